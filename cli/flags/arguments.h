// The command line and the variables as people type them, made ready for CLI11.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace tessera::cli {

// The arguments in reverse, as CLI11 takes them, and with flags such as -ctk in their long forms:
// CLI11 cannot have those beside -c. Throws FlagError for an unknown one.
std::vector<std::string> respell(const std::vector<std::string>& arguments);
std::string_view brief_spelling(std::string_view long_form);  // Empty if respell() knows none.
std::string_view full_spelling(std::string_view name);  // `name` itself if respell() knows none.

// Trims the flags' variables of the whitespace that an env file leaves, such as CR.
void trim_variables();

bool announces_key(const std::string& argument);  // Even if it is misspelt.
// The complaint about `extras`, which were among `arguments`. It never shows a mistyped key.
std::string describe_extras(const std::vector<std::string>& arguments,
                            const std::vector<std::string>& extras);

}  // namespace tessera::cli
