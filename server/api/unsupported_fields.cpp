#include "server/api/unsupported_fields.h"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

namespace tessera {
namespace {

bool never(const Json& /*value*/) { return false; }
bool is_false(const Json& value) { return value == false; }
bool is_true(const Json& value) { return value == true; }
bool is_negative(const Json& value) { return value.is_number() && value < 0; }
bool is_blank(const Json& value) { return value == Json("") || value == Json::array(); }
bool is_empty(const Json& value) { return is_blank(value) || value == Json::object(); }

template <int kValue>
bool equals(const Json& value) {
  return value == kValue;
}

template <int kMax>
bool at_most(const Json& value) {
  return value.is_number() && value <= kMax;
}

bool applies_no_adapter(const Json& adapters) {
  return adapters.is_array() && std::ranges::all_of(adapters, [](const Json& adapter) {
           return adapter.is_object() && adapter.value("scale", Json(0)) == 0;
         });
}

// llama-server's own order, by names or by letters, is the same as not giving one.
bool is_default_order(const Json& samplers) {
  return is_empty(samplers) || samplers == "edskypmxt" ||
         samplers == Json{"penalties", "dry",   "top_n_sigma", "top_k",      "typ_p",
                          "top_p",     "min_p", "xtc",         "temperature"};
}

struct ForeignField {
  std::string_view name;
  bool (*is_off)(const Json&) = is_empty;
  std::string_view advice;
};

constexpr ForeignField kForeignFields[] = {
    // llama-server's.
    {"adaptive_target", is_negative},
    {"chat_format", never},
    {"chat_parser"},
    {"dynatemp_range", at_most<0>},
    {"generation_prompt"},
    {"grammar_lazy", is_false},
    {"grammar_triggers"},
    {"lora", applies_no_adapter},
    {"min_keep", at_most<1>},
    {"mirostat", equals<0>},
    {"n_probs", equals<0>, "here: use 'logprobs'"},
    {"parse_tool_calls", is_true},
    {"post_sampling_probs", is_false},
    {"preserved_tokens"},
    {"reasoning_budget_end_tag"},
    {"reasoning_budget_end_tags"},
    {"reasoning_budget_start_tag"},
    {"samplers", is_default_order},
    // vLLM's.
    {"chat_template", is_empty, "here: start the server with --chat-template-file"},
    {"documents", is_empty, "here: put them in a message"},
    {"include_reasoning", is_true},
    {"logits_processors"},
    {"logprob_token_ids"},
    {"prompt_embeds"},
    {"prompt_logprobs", never, "here: use 'echo' and 'logprobs' on /v1/completions"},
    {"repetition_detection"},
    {"return_prompt_text", is_false},
    {"return_token_ids", is_false},
    {"return_tokens_as_token_ids", is_false},
    {"structural_tag"},
    {"truncate_prompt_tokens", never, "here: a prompt is never cut"},
    {"use_beam_search", is_false},
    {"vllm_xargs"},
    {"watermarking", is_false},
};

}  // namespace

void refuse_unsupported(const Field& field, std::string_view detail) {
  field.refuse(fmt::format("is not supported{}{}", detail.empty() ? "" : " ", detail),
               "unsupported_parameter");
}

void refuse_any_of(const Field& body, std::initializer_list<std::string_view> fields) {
  for (const std::string_view name : fields)
    if (const Field field = body[name]; field && !is_blank(field.json())) refuse_unsupported(field);
}

void refuse_foreign_fields(const Field& body, std::initializer_list<std::string_view> honoured) {
  for (const auto& [name, is_off, advice] : kForeignFields)
    if (const Field field = body[name];
        field && !is_off(field.json()) && std::ranges::count(honoured, name) == 0)
      refuse_unsupported(field, advice);
}

}  // namespace tessera
