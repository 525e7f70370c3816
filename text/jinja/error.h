// How a template fails.
#pragma once

#include <stdexcept>

namespace tessera {

// Bad syntax, an operation that the values do not allow, or a limit passed.
struct TemplateError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// The template itself refused its input with raise_exception(). The message is the template's.
struct TemplateRaised : TemplateError {
  using TemplateError::TemplateError;
};

}  // namespace tessera
