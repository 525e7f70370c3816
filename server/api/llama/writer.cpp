// llama-server's /completion and /infill: the reply.
#include <fmt/format.h>

#include <nlohmann/json.hpp>
#include <span>
#include <utility>

#include "server/api/common_fields.h"
#include "server/api/llama/llama.h"
#include "server/api/openai/openai.h"

namespace tessera::llama {
namespace {

constexpr size_t kMaxResponseFields = 64;

Json describe_settings(const GenerationRequest& request) {
  const Request& work = request.work;
  const Sampling& sampling = work.sampling;
  const int max_tokens = work.max_tokens == kNoTokenLimit ? -1 : work.max_tokens;
  return {{"seed", sampling.seed},
          {"temperature", sampling.temperature},
          {"top_k", sampling.top_k},
          {"top_p", sampling.top_p},
          {"min_p", sampling.min_p},
          {"repeat_penalty", sampling.repeat_penalty},
          {"presence_penalty", sampling.presence_penalty},
          {"frequency_penalty", sampling.frequency_penalty},
          {"top_n_sigma", sampling.top_n_sigma},
          {"typical_p", sampling.typical_p},
          {"xtc_probability", sampling.xtc_probability},
          {"xtc_threshold", sampling.xtc_threshold},
          {"dry_multiplier", sampling.dry.multiplier},
          {"dry_base", sampling.dry.base},
          {"dry_allowed_length", sampling.dry.allowed_length},
          {"dry_penalty_last_n", sampling.dry.last_n},
          {"stop", request.stop_strings},
          {"max_tokens", max_tokens},
          {"n_predict", max_tokens},
          {"n_probs", std::max(sampling.logprobs, 0)}};
}

std::vector<std::string> read_response_fields(const Field& field) {
  if (field && field.size() > kMaxResponseFields)
    field.refuse(fmt::format("may hold at most {} names", kMaxResponseFields));
  std::vector<std::string> paths;
  for (size_t i = 0; field && i < field.size(); ++i) paths.push_back(field.at(i).text());
  return paths;
}

std::string event(const std::string& json) { return fmt::format("data: {}\n\n", json); }

class Writer final : public ReplyWriter {
 public:
  Writer(const Field& body, const GenerationRequest& request, const ServedModel& model)
      : ReplyWriter(random_id("cmpl-")),
        model_(model),
        settings_(describe_settings(request)),
        prompts_(request.work.prompts),
        choices_per_prompt_(request.work.choices),
        alternatives_(request.work.sampling.logprobs),
        return_tokens_(body["return_tokens"].flag(false)),
        timings_per_token_(body["timings_per_token"].flag(false)),
        response_fields_(read_response_fields(body["response_fields"])),
        tallies_(prompts_.size() * choices_per_prompt_) {}

  std::string whole(const std::vector<Delta>& choices, const Usage& usage) override {
    std::string list;
    for (const Delta& choice : choices) {
      count(choice);
      Json reply = ending(choice, usage);
      reply["content"] = choice.text();
      if (return_tokens_) reply["tokens"] = choice.token_ids;
      if (!list.empty()) list += ',';
      list += with_probabilities(chosen_fields(std::move(reply)), choice);
    }
    return choices.size() == 1 ? list : '[' + list + ']';
  }

  std::string events(const Delta& delta) override {
    count(delta);
    const Usage usage = running_usage.value_or(Usage());
    Json piece = part(delta);
    if (timings_per_token_) piece["timings"] = openai::timings(usage);
    std::string events = delta.token_ids.empty() ? "" : event(with_probabilities(piece, delta));
    if (delta.ending) events += event(dump(chosen_fields(ending(delta, usage))));
    return events;
  }

  std::string progress_event(const Delta& delta) override {
    Json piece = part(delta);
    piece["prompt_progress"] = openai::progress(delta);
    return event(dump(piece));
  }

  std::string closing_events(const Usage& /*usage*/) override { return {}; }
  std::string error_event(const ApiError& error) override {
    return event(openai::error_body(error));
  }

 private:
  struct Tally {
    size_t tokens = 0;
    bool has_new_line = false;
  };

  void count(const Delta& delta) {
    tallies_[delta.choice].tokens += delta.token_ids.size();
    tallies_[delta.choice].has_new_line |= delta.text().find('\n') != std::string::npos;
  }

  const std::vector<Token>& prompt_of(const Delta& delta) const {
    return prompts_[delta.choice / choices_per_prompt_];
  }

  Json part(const Delta& delta) const {
    return {{"index", delta.choice},
            {"content", delta.text()},
            {"tokens", delta.token_ids},
            {"stop", false},
            {"id_slot", -1},
            {"tokens_predicted", tallies_[delta.choice].tokens},
            {"tokens_evaluated", prompt_of(delta).size()}};
  }

  Json ending(const Delta& delta, const Usage& usage) const {
    const Tally& tally = tallies_[delta.choice];
    const bool limit = delta.ending == Ending::kLength;
    Json reply = part({.choice = delta.choice});
    reply.update(
        {{"stop", true},
         {"model", model_.name},
         {"generation_settings", settings_},
         {"prompt", model_.tokenizer.decode(prompt_of(delta))},
         {"has_new_line", tally.has_new_line},
         {"truncated", limit && prompt_of(delta).size() + tally.tokens >= model_.context()},
         {"stop_type", limit                                 ? "limit"
                       : delta.ending == Ending::kStopString ? "word"
                                                             : "eos"},
         {"stopping_word", delta.stop_string},
         {"tokens_cached", usage.cached_tokens},
         {"timings", openai::timings(usage)}});
    return reply;
  }

  // A name such as "timings/prompt_n" reaches into an object.
  Json chosen_fields(Json reply) const {
    if (response_fields_.empty()) return reply;
    Json chosen = Json::object();
    for (const std::string& path : response_fields_) {
      const size_t slash = path.find('/');
      const Json* value =
          reply.contains(path.substr(0, slash)) ? &reply[path.substr(0, slash)] : nullptr;
      if (value != nullptr && slash != std::string::npos)
        value =
            value->contains(path.substr(slash + 1)) ? &value->at(path.substr(slash + 1)) : nullptr;
      if (value != nullptr) chosen[path] = *value;
    }
    return chosen;
  }

  // Only one row is ever a tree, which takes several times the memory of its text.
  std::string with_probabilities(const Json& reply, const Delta& delta) const {
    if (alternatives_ < 0 || reply.empty()) return dump(reply);
    std::string rows;
    for (const SampleResult& score : delta.tokens) {
      Json row = entry({score.token, score.logprob});
      for (const TokenLogprob& other : std::span(score.top, alternatives_))
        row["top_logprobs"].push_back(entry(other));
      rows += (rows.empty() ? "" : ",") + dump(row);
    }
    return with_member(dump(reply), "completion_probabilities", '[' + rows + ']');
  }

  Json entry(TokenLogprob scored) const {
    const std::string_view bytes = model_.tokenizer.bytes(scored.token);
    return {{"id", scored.token},
            {"token", bytes},
            {"bytes", std::vector<uint8_t>(bytes.begin(), bytes.end())},
            {"logprob", scored.logprob}};
  }

  const ServedModel& model_;
  Json settings_;
  std::vector<std::vector<Token>> prompts_;
  int choices_per_prompt_;
  int alternatives_;
  bool return_tokens_;
  bool timings_per_token_;
  std::vector<std::string> response_fields_;
  std::vector<Tally> tallies_;
};

}  // namespace

std::unique_ptr<ReplyWriter> make_writer(const Field& body, const GenerationRequest& request,
                                         const ServedModel& model) {
  return std::make_unique<Writer>(body, request, model);
}

}  // namespace tessera::llama
