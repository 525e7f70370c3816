// Runs a parsed template.
#pragma once

#include "text/jinja/syntax.h"

namespace tessera::jinja {

// Of two variables with one name, the first counts.
// Throws TemplateRaised from raise_exception(), and TemplateError for any other failure.
MarkedText render(const Program& program, const Dict& variables);

}  // namespace tessera::jinja
