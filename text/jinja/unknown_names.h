// What a template calls that is not built in, found without running it.
#pragma once

#include <set>
#include <string>

#include "text/jinja/syntax.h"

namespace tessera::jinja {

// Filters and tests, each as in "the filter 'batch'". Only a rendering that reaches one fails.
std::set<std::string> unknown_names(const Program& program);

}  // namespace tessera::jinja
