#include "cli/flags/flags.h"

#include <fmt/format.h>

#include <cctype>
#include <cstdlib>

namespace tessera::cli {

CLI::Option* with_variable(CLI::Option* option) {
  std::string name = "TESSERA_" + option->get_lnames().front();
  for (char& c : name) c = c == '-' ? '_' : static_cast<char>(std::toupper(c));
  return option->envname(name);
}

void refuse_bad_variables(CLI::App& command) {
  for (CLI::Option* option : command.get_options()) {
    const char* const value = std::getenv(option->get_envname().c_str());
    if (option->count() > 0 || value == nullptr || *value == '\0') continue;
    try {
      option->add_result(std::string(value))->run_callback();
    } catch (const CLI::Error& error) {
      throw CLI::ValidationError(option->get_envname(), error.what());
    }
  }
}

CLI::Validator between(int least, int most) { return CLI::Range(least, most).description(""); }

// CLI::Range would let NaN pass.
CLI::Validator within(Range range) {
  return {[range](const std::string& text) {
            double value = 0;
            const bool fits = CLI::detail::lexical_cast(text, value) && range.least <= value &&
                              value <= range.most;
            return fits ? ""
                        : fmt::format("it takes a number from {} to {}, not '{}'", range.least,
                                      range.most, text);
          },
          ""};
}

CLI::Validator not_a_flag_of(const CLI::App& command) {
  return {[&command](const std::string& value) {
            const std::string name = value.substr(0, value.find('='));
            const bool flag = name.starts_with('-') && command.get_option_no_throw(name) != nullptr;
            return flag ? "it needs a value before " + name : "";
          },
          ""};
}

std::vector<double> numbers(std::string list, Range range, const char* flag, const char* what) {
  std::ranges::replace(list, '/', ',');
  std::vector<double> values;
  for (const std::string& item : CLI::detail::split(list, ',')) {
    double& value = values.emplace_back();
    if (!CLI::detail::lexical_cast(CLI::detail::trim_copy(item), value) ||
        !(value >= range.least && value <= range.most))
      throw CLI::ValidationError(flag, std::string("it takes ") + what);
  }
  return values;
}

CLI::Option* add_parsed(CLI::App& command, const char* name, const char* type, const char* help,
                        const std::function<void(const std::string&)>& parse) {
  return with_variable(command.add_option_function<std::string>(name, parse, help))
      ->type_name(type)
      ->take_last();
}

}  // namespace tessera::cli
