#include "tests/onnx_suite/exceptions.h"

namespace fuseline {

const std::vector<const char*>& refused_cases() {
  static const std::vector<const char*> kCases = {
      // Strings, sequences and optionals.
      "*STRING*", "equal_string*", "identity_opt", "identity_sequence", "if_opt", "if_seq",
      "loop13_seq", "loop16_seq_none", "optional_*", "regex_full_match_*", "sequence_*",
      "split_to_sequence_*", "string_*", "strnormalizer_*", "tfidfvectorizer_*",
      // Reals of 8 bits or fewer, integers of fewer than 8, and packed data.
      "*FLOAT[468]*", "*INT[24]*", "*quantizelinear_e[45]m*", "*quantizelinear_float[46]*",
      "*quantizelinear_*int[24]", "bitcast_*", "dequantizepacked_*",
      // Training.
      "adagrad*", "adam*", "*momentum*",
      // Image files.
      "image_decoder_*",
      // Forms of supported ops.
      "scan_sum", "scatter_elements_mean*", "scatternd_mean*",
      // Other ops.
      "ai_onnx_ml_*", "*deform_conv_*", "cumprod_*", "tensorscatter*"};
  return kCases;
}

const std::vector<const char*>& refused_function_cases() {
  static const std::vector<const char*> kCases = {
      "causal_conv_with_state_*", "flexattention*", "groupedmatmul*", "linear_attention_*",
      "logcumsumexp_*",           "pack_*",         "unpack_*"};
  return kCases;
}

const std::vector<const char*>& random_cases() {
  static const std::vector<const char*> kCases = {
      "bernoulli*", "training_dropout", "training_dropout_default*", "training_dropout_mask"};
  return kCases;
}

const std::vector<DisputedCases>& disputed_cases() {
  using enum SuiteRelease;
  static const std::vector<DisputedCases> kCases = {
      // The stored bfloat16 tensors are marked as uint16. The newer release has them right.
      {kDebian, "cast*_BFLOAT16_to_FLOAT*"},
      {kDebian, "cast*_FLOAT_to_BFLOAT16*"},
      // These align the corners to a fractional output size, and not to the result's own. The newer
      // release has them right.
      {kDebian, "resize_downsample_scales_*_align_corners"},
      // The stored indices are those of a smaller result than output_shape. The newer release has
      // them right, and ONNX Runtime gives ours.
      {kDebian, "maxunpool_export_with_output_shape"},
      // In 1.17 these do not saturate. The newer release has them right.
      {kDebian, "qlinearmatmul_*_int8_*"},
      // The stored values have four digits.
      {kNewer, "averagepool_2d_ceil_last_window_starts_on_pad"},
      // The stored values count what ceil_mode overhangs toward the mean. ONNX Runtime gives ours.
      {kDebian, "averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"},
      {kNewer, "averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"},
      // Each loss is log(1 + x) for an x below the type's precision. Fuseline rounds it to zero.
      {kNewer, "sce_small_loss_float[36]*"},
  };
  return kCases;
}

}  // namespace fuseline
