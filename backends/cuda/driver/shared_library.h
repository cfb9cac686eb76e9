#pragma once

#include <string>

namespace fuseline::cuda {

// A library opened at run time, and kept for the life of the process.
class SharedLibrary {
 public:
  // Searches the loader's path, the machine's toolkit, and that of the build. Throws kUnavailable.
  explicit SharedLibrary(std::string file);

  // Throws kUnavailable if the library lacks the function.
  template <class Pointer>
  [[nodiscard]] Pointer function(const char* name) const {
    return reinterpret_cast<Pointer>(symbol(name));
  }

  // Where it was found.
  [[nodiscard]] std::string path() const;

 private:
  [[nodiscard]] void* symbol(const char* name) const;

  std::string file_;
  void* handle_;
};

}  // namespace fuseline::cuda

// Declares a pointer to a function as a member of a struct whose first member is `library`. CUDA's
// headers rename many functions with macros, so the name is expanded before it is quoted.
#define FUSELINE_IMPORT(name) FUSELINE_IMPORT_EXPANDED(name)
#define FUSELINE_IMPORT_EXPANDED(name) \
  decltype(&::name) name = library.function<decltype(&::name)>(#name)  // NOLINT(*-parentheses)
