#include "scheduler/sequence.h"

#include <algorithm>
#include <array>
#include <stdexcept>
#include <utility>

#include "models/step/pooling.h"
#include "runtime/vision/image_embeddings.h"

namespace tessera {
namespace {

void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

void validate_images(const Request& request, const RunnerLimits& limits) {
  require(request.images.empty() || request.prompts.size() == 1, "images need a single prompt");
  for (int end = 0; const PromptImage& image : request.images) {
    require(image.position >= end && image.tokens > 0 &&
                image.tokens <= std::ssize(request.prompts.front()) - image.position,
            "an image lies outside its prompt, or overlaps another");
    require(image.embeddings && image.first_row >= 0 &&
                image.tokens <= image.embeddings->tokens() - image.first_row,
            "an image has more tokens than embeddings");
    require(image.columns == 0 || (image.columns > 0 && image.tokens % image.columns == 0),
            "an image's tokens do not fill its grid");
    require(
        limits.bidirectional_image_tokens == 0 || image.tokens <= limits.bidirectional_image_tokens,
        "an image does not fit a step");
    end = image.end();
  }
}

ImageKey key_of(const PromptImage& image) {
  const std::array tile = {image.first_row, image.columns};
  return {image.position, image.end(), sha256({bytes_of(image.digest), bytes_of(tile)})};
}

// A request that passes cannot make the runner throw, which would end every other request too.
void validate(const Request& request, const RunnerLimits& limits) {
  const auto in_vocabulary = [&](Token token) { return token >= 0 && token < limits.vocab; };
  const Sampling& sampling = request.sampling;
  const int context = std::min(limits.context, request.max_length);
  require(!request.prompts.empty() && request.choices > 0, "the request has no choices");
  require(!pools(limits.pooler) || (request.choices == 1 && !request.score_prompt),
          "this model generates no text");
  require(request.max_tokens >= 0, "max_tokens is negative");
  require(sampling.logprobs <= kMaxTopLogprobs, "the request asks for too many logprobs");
  require(sampling.dry.last_n <= kMaxDryTokens, "DRY looks back too far");
  require(
      !sampling.breakers || (sampling.breakers->heads.size() <= DryBreakers::most(limits.vocab) &&
                             sampling.breakers->tails.size() <= DryBreakers::kMaxTailTokens),
      "DRY has too many sequence breakers");
  require(sampling.logprobs >= 0 || !request.score_prompt, "scoring a prompt needs logprobs");
  require(std::ranges::all_of(sampling.bias, in_vocabulary, &std::pair<Token, float>::first),
          "a biased token is outside the vocabulary");
  require(std::ranges::all_of(request.prediction, in_vocabulary),
          "a predicted token is outside the vocabulary");
  for (const auto& prompt : request.prompts) {
    require(!prompt.empty(), "a prompt is empty");
    require(std::ssize(prompt) + std::min(request.max_tokens, 1) <= context,
            "a prompt does not fit the context");
    require(std::ranges::all_of(prompt, in_vocabulary), "a prompt token is outside the vocabulary");
  }
  validate_images(request, limits);
}

double seconds(Clock::time_point from, Clock::time_point to) {
  return std::chrono::duration<double>(to - from).count();
}

}  // namespace

// The length that drafts may not pass. A checkpoint must be written at a position that the host
// knows, so they stop short of the next one.
int Sequence::draft_horizon(const Retention& retention) const {
  if (!retention.needs_checkpoints()) return final_length();
  const int interval = retention.checkpoint_interval;
  return std::min(final_length(), (committed / interval + 1) * interval - 1);
}

int Sequence::unscheduled(const Retention& retention) const {
  if (phase() == Phase::kPrefill) return prompt_length - committed;
  if (unverified > 0 && scheduled() >= draft_horizon(retention)) return 0;
  return std::min(known() + samples_in_flight, final_length()) - committed;
}

int Sequence::draft_capacity(const Retention& retention) const {
  return decoding ? std::max(draft_horizon(retention) - scheduled() - 1, 0) : 0;
}

bool Sequence::needs_mask(int more_rows) const {
  return matcher && matcher->needs_mask(scheduled() + 1 + more_rows - prompt_length);
}

std::span<const Token> Sequence::reusable() const {
  if (!cached || !request->cache_prompt) return {};
  return std::span(tokens).first(scoring() ? scores->size() : tokens.size() - 1);
}

Sampling Sequence::sampling() const {
  Sampling own = request->sampling;
  own.seed += request->prompts_share_seeds ? choice % request->choices : choice;
  return own;
}

Update Sequence::next_update() {
  Update update{.choice = choice, .time = Clock::now()};
  if (first_token) return update;
  first_token = update.time;
  update.beginning = {submitted, admitted.value_or(update.time), cached_tokens};
  update.prompt_scores = scores;
  return update;
}

Outcome Sequence::outcome(Finish finish) const {
  const auto now = Clock::now();
  return {.finish = finish,
          .cached_tokens = cached_tokens,
          .generated_tokens = generated(),
          .queue_seconds = seconds(submitted, admitted.value_or(now)),
          .prompt_seconds = seconds(admitted.value_or(now), first_token.value_or(now)),
          .generation_seconds = seconds(first_token.value_or(now), now)};
}

std::vector<SequencePtr> make_sequences(Request request, const RunnerLimits& limits,
                                        CancelSignal signal) {
  if (pools(limits.pooler)) request.max_tokens = 0;
  validate(request, limits);
  const auto shared = std::make_shared<const Request>(std::move(request));
  Sequence seq{
      .request = shared, .cached = !needs_whole_prompts(limits.pooler), .submitted = Clock::now()};
  seq.channel = std::make_shared<Channel>(
      static_cast<int>(shared->prompts.size()) * shared->choices, std::move(signal));
  for (const PromptImage& image : shared->images) seq.image_keys.push_back(key_of(image));

  const auto origin = std::make_shared<GrammarMatcher::Origin>();
  origin->constraint = shared->constraint;

  const int max_forced = limits.drafting.lookup && limits.max_drafts > 0 ? kMaxDrafts : 0;
  std::vector<SequencePtr> sequences;
  for (const auto& prompt : shared->prompts) {
    seq.tokens = TokenHistory(prompt);
    seq.prompt_length = seq.known();
    seq.max_tokens = std::min(shared->max_tokens,
                              std::min(limits.context, shared->max_length) - seq.prompt_length);
    if (shared->score_prompt) seq.scores = std::make_shared<std::vector<SampleResult>>();
    for (int i = 0; i < shared->choices; ++i, ++seq.choice) {
      if (shared->constraint && shared->max_tokens > 0)
        seq.matcher = std::make_shared<GrammarMatcher>(origin, limits.vocab, max_forced);
      sequences.push_back(std::make_shared<Sequence>(seq));
    }
  }
  return sequences;
}

}  // namespace tessera
