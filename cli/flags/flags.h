// How a flag is declared: each has a variable, and a value that is checked.
#pragma once

#include <CLI/CLI.hpp>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "server/limits.h"
#include "weights/file.h"

namespace tessera::cli {

constexpr int kMaxTokens = 1 << 24;

// --ctx-size can also be given as TESSERA_CTX_SIZE.
CLI::Option* with_variable(CLI::Option* option);
// CLI11 passes over a variable whose value fails its check.
void refuse_bad_variables(CLI::App& command);

CLI::Validator between(int least, int most);
CLI::Validator within(Range range);
// After a variable that expands to nothing, CLI11 would take the next flag for the value.
CLI::Validator not_a_flag_of(const CLI::App& command);

template <class Value>
CLI::Option* add(CLI::App& command, const char* names, Value& value, const char* type,
                 const char* help) {
  CLI::Option* const option = with_variable(command.add_option(names, value, help));
  option->type_name(type)->check(not_a_flag_of(command));
  if (std::string_view(type) == "PATH") option->transform(expand_tilde);
  if constexpr (CLI::detail::is_mutable_container<Value>::value)
    return option->delimiter(',')->allow_extra_args(false);
  return option->take_last();
}

// A list such as 3,1 or 3/1. If it is none, the error says that `flag` takes `what`.
std::vector<double> numbers(std::string list, Range range, const char* flag, const char* what);

CLI::Option* add_parsed(CLI::App& command, const char* name, const char* type, const char* help,
                        const std::function<void(const std::string&)>& parse);

}  // namespace tessera::cli
