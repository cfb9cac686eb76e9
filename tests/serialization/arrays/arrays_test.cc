#include "serialization/arrays/arrays.h"

#include <cmath>
#include <csignal>
#include <fstream>

#include "serialization/arrays/npy.h"
#include "serialization/arrays/zip_archive.h"
#include "serialization/files/draft_file.h"
#include "serialization/files/files.h"
#include "tests/serialization/support.h"

namespace fuseline {
namespace {

using namespace std::string_literals;

const std::filesystem::path kArrayFiles = FUSELINE_SOURCE_DIR "/tests/serialization/arrays/files";

std::string npy_file(char version, const std::string& header, const std::string& data) {
  std::string length(version == 1 ? 2 : 4, '\0');
  length[0] = static_cast<char>(header.size());
  return std::string(kNpyMagic) + version + '\0' + length + header + data;
}

std::string npy_header(const std::string& type, const std::string& shape, bool fortran = false) {
  return absl::StrCat("{'descr': '", type, "', 'fortran_order': ", fortran ? "True" : "False",
                      ", 'shape': (", shape, "), }\n");
}

TEST(Arrays, ReadsEveryVersionAndOrder) {
  for (const char version : {1, 2, 3}) {
    const Tensor plain = parse_npy(npy_file(version, npy_header("<i2", "2,"), "\1\0\0\1"s));
    EXPECT_THAT(integers_of(plain), ElementsAre(1, 256));
  }
  EXPECT_THAT(integers_of(parse_npy(npy_file(1, npy_header(">i2", "2,"), "\1\0\0\1"s))),
              ElementsAre(256, 1));
  const Tensor fortran = parse_npy(npy_file(1, npy_header("|u1", "2, 3", true), "\1\4\2\5\3\6"));
  EXPECT_THAT(fortran.shape(), ElementsAre(2, 3));
  EXPECT_THAT(integers_of(fortran), ElementsAre(1, 2, 3, 4, 5, 6));
  const Tensor scalar = parse_npy(npy_file(1, npy_header("|b1", ""), "\7"));
  EXPECT_EQ(type_of(scalar).to_string(), "bool[]");
  EXPECT_EQ(integer_at(scalar, 0), 1);
}

// write_arrays.py makes these with NumPy and ONNX.
TEST(Arrays, EveryFormOfAFileGivesTheSameArray) {
  std::vector<double> expected;
  for (int i = 1; i <= 24; ++i) expected.push_back(i / 4.0);
  int count = 0;
  for (const auto& file : std::filesystem::directory_iterator(kArrayFiles)) {
    SCOPED_TRACE(file.path());
    const Tensor array = read_array(file);
    EXPECT_THAT(array.shape(), ElementsAre(2, 3, 4));
    EXPECT_EQ(reals_of(array), expected);
    ++count;
  }
  EXPECT_EQ(count, 11);
}

TEST(Arrays, AnArchiveCannotClaimMoreThanItHolds) {
  // Changes the unpacked size in the archive's directory.
  const auto failure_claiming = [](const std::string& size) {
    std::string archive = read_file(kArrayFiles / "compressed.npz");
    archive.replace(archive.find("PK\1\2") + 24, size.size(), size);
    return failure_of([&] { unzip(archive); });
  };
  EXPECT_THAT(failure_claiming("\0\0\0\x7F"s), HasSubstr("claims to unpack to more than"));
  EXPECT_THAT(failure_claiming("\1\0\0\0"s), HasSubstr("damaged"));
}

TEST(Arrays, ADamagedArchiveIsRefusedOrGivesTheSameContents) {
  for (const char* name : {"stored.npz", "compressed.npz", "zip64.npz"}) {
    const std::string archive = read_file(kArrayFiles / name);
    const std::string contents = unzip(archive).at("x.npy");
    for (std::size_t at = 0; at < archive.size(); ++at) {
      SCOPED_TRACE(absl::StrCat(name, " at ", at));
      EXPECT_THAT(failure_of([&] { unzip(archive.substr(0, at)); }), HasSubstr("truncated"));
      std::string damaged = archive;
      damaged[at] = static_cast<char>(~damaged[at]);
      try {
        EXPECT_THAT(unzip(damaged), ElementsAre(testing::Pair(testing::_, contents)));
      } catch (const Error& error) {
        EXPECT_EQ(error.code(), absl::StatusCode::kInvalidArgument);
      }
    }
  }
}

TEST(Arrays, AnArchiveSaysWhyItCannotBeUnpacked) {
  const auto failure_with = [](int field, char value) {
    std::string archive = read_file(kArrayFiles / "compressed.npz");
    archive[archive.find("PK\1\2") + field] = value;
    return failure_of([&] { unzip(archive); });
  };
  EXPECT_THAT(failure_with(8, 1), HasSubstr("encrypted"));
  EXPECT_THAT(failure_with(10, 12), HasSubstr("not Deflate, but method 12"));
}

TEST(Arrays, RefusesBadArrays) {
  const auto failure = [](const std::string& type, const std::string& shape) {
    return failure_of([&] { parse_npy(npy_file(1, npy_header(type, shape), "1234")); });
  };
  EXPECT_THAT(failure("|O", "1,"), HasSubstr("pickled"));
  EXPECT_THAT(failure("<c8", "1,"), HasSubstr("unsupported NumPy type 'c8'"));
  EXPECT_THAT(failure("<f4", "1000000000000,"), HasSubstr("truncated"));
  EXPECT_THAT(failure("<f4", "4294967296, 4294967296"), HasSubstr("not a possible shape"));
  EXPECT_THAT(failure("<f4", "-1,"), HasSubstr("not a possible shape"));
  EXPECT_THAT(failure("<f4", "0, 4294967296, 4294967296"), HasSubstr("not a possible shape"));
  EXPECT_THAT(failure_of([] {
                parse_npy(npy_file(1, "{'descr':'|u1','fortran_order':1,'shape':()}", "1"));
              }),
              HasSubstr("'1' is not a possible fortran_order"));
  const std::string whole = npy_preamble(floats({2}, {1, 2})) + "12345678";
  EXPECT_THAT(failure_of([&] { parse_npy(whole + whole); }), HasSubstr("followed by another"));
  for (std::size_t size = 0; size < whole.size(); ++size) {
    EXPECT_THAT(failure_of([&] { parse_npy(whole.substr(0, size)); }), HasSubstr("truncated"));
  }
}

TEST(Arrays, ArchivesKeepNamesTypesAndValues) {
  const auto path = fresh_folder() / "arrays.npz";
  write_npz(path, {{"a/b:0", floats({2, 1}, {1.5, -2})},
                   {"empty", int64s({0, 3}, {})},
                   {"brain", converted(floats({}, {3}), ElementType::kBFloat16)}});
  const Tensors arrays = read_arrays(path);
  ASSERT_EQ(arrays.size(), 3);
  EXPECT_THAT(reals_of(arrays.at("a/b:0")), ElementsAre(1.5, -2));
  EXPECT_EQ(type_of(arrays.at("empty")).to_string(), "int64[0,3]");
  EXPECT_THAT(arrays.at("brain").values<float>(), ElementsAre(3));
  EXPECT_THAT(failure_of([&] { read_array(path); }), HasSubstr("this holds 3"));

  replace_file(path, read_file(path).substr(0, 200));
  EXPECT_THAT(failure_of([&] { read_arrays(path); }),
              HasSubstr("arrays.npz: the archive is truncated"));
  write_npz(path, {});
  EXPECT_TRUE(read_arrays(path).empty());
}

TEST(Arrays, ConvertsOnlyWhatFits) {
  const auto doubles = [](const std::vector<double>& values) {
    return tensor_of_reals(ElementType::kFloat64, {std::ssize(values)}, values);
  };
  const auto failure = [](const Tensor& tensor, ElementType type) {
    return failure_of([&] { converted(tensor, type); });
  };
  EXPECT_THAT(converted(doubles({0.1, -HUGE_VAL}), ElementType::kFloat32).values<float>(),
              ElementsAre(0.1F, -HUGE_VALF));
  EXPECT_THAT(converted(int64s({1}, {-7}), ElementType::kInt32).values<int>(), ElementsAre(-7));
  EXPECT_THAT(failure(doubles({1, 1e39}), ElementType::kFloat32), HasSubstr("element 1 is 1e+39"));
  EXPECT_THAT(failure(doubles({0.5}), ElementType::kInt64), HasSubstr("does not fit int64"));
  EXPECT_THAT(failure(int64s({1}, {1LL << 31}), ElementType::kInt32), HasSubstr("does not fit"));
  EXPECT_THAT(failure(int64s({1}, {-1}), ElementType::kUInt64), HasSubstr("does not fit"));
}

TEST(Files, AnInterruptedWriteLeavesTheOldFile) {
  const auto path = fresh_folder() / "out";
  replace_file(path, "old");
  const auto write_half = [](std::ostream& file) {
    file << "half" << std::flush;
    std::raise(SIGKILL);
  };
  EXPECT_EXIT(replace_file(path, write_half), testing::KilledBySignal(SIGKILL), "");
  EXPECT_EQ(read_file(path), "old");
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(path.parent_path()), {}), 1);
}

TEST(Files, AnInterruptedProgramRemovesADraftThatHasAName) {
  const auto folder = fresh_folder();
  const auto write_half = [&] {
    remove_draft_when_interrupted();
    const DraftFile draft(folder / "out", /*may_be_nameless=*/false);
    std::ofstream(draft.path()) << "half";
    if (!std::filesystem::is_empty(folder)) std::raise(SIGTERM);
  };
  EXPECT_EXIT(write_half(), testing::KilledBySignal(SIGTERM), "");
  EXPECT_TRUE(std::filesystem::is_empty(folder));
}

TEST(Files, AReadOnlyFileIsKept) {
  const auto path = fresh_folder() / "out";
  replace_file(path, "old");
  std::filesystem::permissions(path, std::filesystem::perms::owner_read);
  EXPECT_THAT(failure_of([&] { replace_file(path, "new"); }), HasSubstr("out: it is read-only"));
  EXPECT_EQ(read_file(path), "old");
}

TEST(Files, AFailedWriteLeavesTheOldFile) {
  const auto folder = fresh_folder();
  replace_file(folder / "out", "old");
  const auto write_half = [](std::ostream& file) {
    file << "half" << std::flush;
    invalid("stopped");
  };
  EXPECT_THAT(failure_of([&] { replace_file(folder / "out", write_half); }),
              HasSubstr("out: stopped"));
  EXPECT_EQ(read_file(folder / "out"), "old");
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(folder), {}), 1);
  EXPECT_THAT(failure_of([&] { replace_file(folder / "none" / "out", "new"); }),
              HasSubstr("cannot write the file"));
}

}  // namespace
}  // namespace fuseline
