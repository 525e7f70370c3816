// What gpt-oss's template needs of a chat, beyond what other templates do.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>

namespace tessera::harmony {

// Each takes any JSON, and leaves what it does not know for the template to refuse.
void adapt_messages(nlohmann::ordered_json& messages);
void adapt_tools(nlohmann::ordered_json& tools);
void adapt_variables(nlohmann::ordered_json& variables);

// How the developer's message gives the schema of an answer. The template has no place for it.
std::string describe_format(const nlohmann::ordered_json& schema);

}  // namespace tessera::harmony
