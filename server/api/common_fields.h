// The fields that every dialect reads alike: sampling, stopping and streaming.
#pragma once

#include <limits>
#include <string>
#include <vector>

#include "server/api/dialect.h"
#include "server/api/unsupported_fields.h"

namespace tessera {

// Gives `body` those of RequestDefaults::fields that it leaves out.
void add_default_fields(Json& body, const ServedModel& model);
// Puts the tenant before the body's cache_salt, so that the salt alone scopes every cache.
void add_tenant_to_salt(Json& body, const std::string& tenant);

void read_cache_fields(const Field& body, Request& work);  // cache_prompt and cache_salt.
// All but the prompts, max_tokens and logprobs, which each dialect spells in its own way.
// The caller reads the `honoured` fields, which other routes refuse.
Job read_common_fields(const Field& body, const ServedModel& model,
                       std::initializer_list<std::string_view> honoured = {});
// The same, for a dialect whose reply has no room for several choices.
Job read_common_fields_for_one(const Field& body, const ServedModel& model);

inline constexpr int kNoTokenLimit = std::numeric_limits<int>::max();
int read_max_tokens(const Field& field, int fallback = kNoTokenLimit);
// The same, where the server's default comes before the route's.
int read_max_tokens(const Field& field, const ServedModel& model, int routes_own = kNoTokenLimit);
std::vector<std::string> read_stop_strings(const Field& field);

std::vector<Token> encode_prompt(const std::string& text, EncodeOptions options,
                                 const ServedModel& model);
// For a text that is no prompt, and has more than kMaxTokenized tokens.
[[noreturn]] void refuse_too_many_tokens(const Field& field);

}  // namespace tessera
