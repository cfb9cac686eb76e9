#pragma once

#include <string>

#include "fuseline/records.h"
#include "tests/support/conformance.h"

namespace fuseline::records {

template <class Function>
auto batch_of(const Function& function) {
  return value_or_throw(function.batch({.device = device_of_test()}));
}

// The message of an error, or "OK".
template <class Result>
std::string message_of(const Result& result) {
  return result.ok() ? "OK" : std::string(result.status().message());
}

}  // namespace fuseline::records
