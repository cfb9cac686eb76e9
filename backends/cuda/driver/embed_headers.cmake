# Writes OUTPUT, a source file that defines embedded_headers() from the files in HEADERS.
set(entries "")
foreach(header ${HEADERS})
  file(RELATIVE_PATH name ${ROOT} ${header})
  file(READ ${header} text)
  string(APPEND entries "      {\"${name}\", R\"embedded(${text})embedded\"},\n")
endforeach()

file(WRITE ${OUTPUT} "#include \"backends/cuda/driver/embedded_headers.h\"

std::span<const fuseline::cuda::EmbeddedHeader> fuseline::cuda::embedded_headers() {
  static constexpr EmbeddedHeader kHeaders[] = {
${entries}  };
  return kHeaders;
}
")
