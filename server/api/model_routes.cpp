#include "server/api/model_routes.h"

#include <fmt/format.h>

#include <array>
#include <nlohmann/json.hpp>

#include "server/api/common_fields.h"
#include "server/limits.h"
#include "text/streaming.h"

namespace tessera {
namespace {

// Text if the token is UTF-8 by itself, or else its bytes.
Json piece(std::string_view bytes) {
  if (to_valid_utf8(bytes) == bytes) return bytes;
  return std::vector<uint8_t>(bytes.begin(), bytes.end());
}

std::vector<Token> encode(const Field& body, const Tokenizer& tokenizer) {
  const EncodeOptions options{.add_special = body["add_special"].flag(false),
                              .parse_special = body["parse_special"].flag(true),
                              .give_up_above = kMaxTokenized};
  try {
    return tokenizer.encode(body["content"].text(), options);
  } catch (const TextTooLong&) {
    refuse_too_many_tokens(body["content"]);
  }
}

Json describe_slot(const SlotStats& slot) {
  return {{"decoding", slot.decoding},
          {"prompt_tokens", slot.prompt_tokens},
          {"position", slot.position},
          {"generated_tokens", slot.generated_tokens}};
}

Json describe_defaults(const RequestDefaults& defaults) {
  const int max_tokens = defaults.max_tokens.value_or(-1);
  return {{"seed", defaults.seed},
          {"temperature", defaults.temperature},
          {"top_k", defaults.top_k},
          {"top_p", defaults.top_p},
          {"min_p", defaults.min_p},
          {"repeat_penalty", defaults.repeat_penalty},
          {"repeat_last_n", defaults.repeat_last_n},
          {"repetition_penalty", defaults.repetition_penalty},
          {"presence_penalty", defaults.presence_penalty},
          {"frequency_penalty", defaults.frequency_penalty},
          {"top_n_sigma", defaults.top_n_sigma},
          {"typical_p", defaults.typical_p},
          {"xtc_probability", defaults.xtc_probability},
          {"xtc_threshold", defaults.xtc_threshold},
          {"dry_multiplier", defaults.dry_multiplier},
          {"dry_base", defaults.dry_base},
          {"dry_allowed_length", defaults.dry_allowed_length},
          {"dry_penalty_last_n", defaults.dry_penalty_last_n},
          {"dry_sequence_breakers", defaults.dry_sequence_breakers},
          {"max_tokens", max_tokens},
          {"n_predict", max_tokens}};
}

const char* name_of(ModelState state) {
  constexpr std::array kNames = {"unloaded", "loading", "loaded", "sleeping"};
  return kNames.at(static_cast<size_t>(state));
}

Json describe_model(const ModelStatus& status, bool with_state) {
  const ServedModel* const model = status.model.get();
  Json entry = {{"id", status.name},
                {"aliases", status.labels.aliases},
                {"tags", status.labels.tags},
                {"object", "model"},
                {"created", model != nullptr ? model->created : 0},
                {"owned_by", "tessera"}};
  if (model != nullptr) {
    entry["max_model_len"] = model->context();
    entry["meta"] = {{"n_ctx", model->context()}, {"n_vocab", model->vocab()}};
    entry["architecture"]["input_modalities"] =
        model->images != nullptr ? Json::array({"text", "image"}) : Json::array({"text"});
  }
  if (with_state) entry["status"] = {{"value", name_of(status.state)}, {"failed", status.failed}};
  return entry;
}

}  // namespace

std::string describe_model(const ModelRegistry& registry, const std::string& name) {
  return dump(describe_model(registry.status(name), registry.options().by_name));
}

std::string list_models(const ModelRegistry& registry) {
  Json models = Json::array();
  for (const ModelStatus& status : registry.statuses())
    models.push_back(describe_model(status, registry.options().by_name));
  return dump({{"object", "list"}, {"data", models}});
}

std::string describe_router(const RegistryOptions& options) {
  return dump({{"role", "router"},
               {"max_instances", options.max_loaded},
               {"models_autoload", options.autoload},
               {"build_info", options.fingerprint}});
}

std::string describe_properties(const ServedModel& model, bool sleeping) {
  return dump({{"default_generation_settings",
                {{"params", describe_defaults(model.defaults)}, {"n_ctx", model.context()}}},
               {"total_slots", model.engine.limits().slots},
               {"model_alias", model.name},
               {"model_path", model.labels.file},
               {"modalities", {{"vision", model.images != nullptr}, {"audio", false}}},
               {"bos_token", model.tokenizer.bytes(model.tokenizer.bos().value_or(-1))},
               {"eos_token", model.tokenizer.bytes(model.tokenizer.eos().value_or(-1))},
               {"build_info", model.fingerprint},
               {"is_sleeping", sleeping}});
}

std::string describe_slots(const ServedModel& model) {
  Json slots = Json::array();
  for (int id = 0; id < model.engine.limits().slots; ++id)
    slots.push_back({{"id", id},
                     {"n_ctx", model.context()},
                     {"speculative", model.engine.limits().max_drafts > 0},
                     {"is_processing", false}});
  const EngineStats stats = model.engine.stats();
  for (const SlotStats& slot : stats.slots)
    slots[slot.slot].update(
        {{"is_processing", true},
         {"n_prompt_tokens", slot.prompt_tokens},
         {"n_prompt_tokens_processed", std::min(slot.position, slot.prompt_tokens)},
         {"next_token", Json::array({{{"n_decoded", slot.generated_tokens}}})}});
  return dump(slots);
}

std::string describe_status(const ModelStatus& status) {
  if (status.state != ModelState::kLoaded)
    return dump({{"model", status.name}, {"state", name_of(status.state)}});
  const ServedModel& model = *status.model;
  const RunnerLimits& limits = model.engine.limits();
  const EngineStats stats = model.engine.stats();
  Json::array_t slots(limits.slots);
  for (const SlotStats& slot : stats.slots) slots[slot.slot] = describe_slot(slot);
  return dump({{"model", model.name},
               {"context", limits.context},
               {"slots", slots},
               {"queued", stats.queued},
               {"pages", limits.pages},
               {"pages_used", stats.pages_used},
               {"pages_cached", stats.pages_cached},
               {"prompt_tokens_computed", stats.prompt_tokens},
               {"prompt_tokens_cached", stats.cached_tokens},
               {"generated_tokens", stats.generated_tokens}});
}

std::string tokenize(const Field& body, const ServedModel& model) {
  const bool with_pieces = body["with_pieces"].flag(false);
  // Written directly: as a tree, millions of pieces would take gigabytes.
  std::string list;
  for (const Token token : encode(body, model.tokenizer)) {
    if (!list.empty()) list += ',';
    list += with_pieces ? fmt::format(R"({{"id":{},"piece":{}}})", token,
                                      dump(piece(model.tokenizer.bytes(token))))
                        : std::to_string(token);
  }
  return fmt::format(R"({{"tokens":[{}]}})", list);
}

std::string detokenize(const Field& body, const ServedModel& model) {
  const std::vector<Token> tokens = body["tokens"].tokens(model.vocab());
  size_t bytes = 0;
  for (const Token token : tokens) bytes += model.tokenizer.bytes(token).size();
  if (bytes > kMaxDetokenizedBytes)
    body["tokens"].refuse(fmt::format("may spell at most {} MiB", kMaxDetokenizedBytes >> 20));
  return dump({{"content", model.tokenizer.decode(tokens)}});
}

}  // namespace tessera
