// Inside the library a failure is an exception that carries a Status. `guarded` turns it back into
// one at the public surface, so no exception reaches a caller.
#pragma once

#include <new>
#include <stdexcept>
#include <string>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"

namespace fuseline {

class Error : public std::runtime_error {
 public:
  Error(absl::StatusCode code, const std::string& message)
      : std::runtime_error(message), code_(code) {}

  [[nodiscard]] absl::StatusCode code() const { return code_; }
  [[nodiscard]] absl::Status status() const { return {code_, what()}; }

 private:
  absl::StatusCode code_;
};

// The user's model, file or tensor is at fault.
template <class... Parts>
[[noreturn]] void invalid(const Parts&... parts) {
  throw Error(absl::StatusCode::kInvalidArgument, absl::StrCat(parts...));
}

// The request is valid, but Fuseline cannot serve it.
template <class... Parts>
[[noreturn]] void unsupported(const Parts&... parts) {
  throw Error(absl::StatusCode::kUnimplemented, absl::StrCat(parts...));
}

template <class... Parts>
[[noreturn]] void exhausted(const Parts&... parts) {
  throw Error(absl::StatusCode::kResourceExhausted, absl::StrCat(parts...));
}

// Fuseline, or a library under it, is at fault.
template <class... Parts>
[[noreturn]] void internal_error(const Parts&... parts) {
  throw Error(absl::StatusCode::kInternal, absl::StrCat(parts...));
}

// Runs `body`, which returns a Status or a StatusOr, and returns what it throws in the same way.
template <class Body>
auto guarded(Body&& body) -> decltype(body()) {
  try {
    return body();
  } catch (const Error& error) {
    return error.status();
  } catch (const std::bad_alloc&) {
    return absl::ResourceExhaustedError("out of host memory");
  } catch (const std::exception& error) {
    return absl::InternalError(error.what());
  }
}

// The value of a StatusOr; throws its error.
template <class Result>
auto value_or_throw(Result result) {
  if (!result.ok()) throw Error(result.status().code(), std::string(result.status().message()));
  return *std::move(result);
}

}  // namespace fuseline
