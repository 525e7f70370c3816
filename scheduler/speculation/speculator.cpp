#include "scheduler/speculation/speculator.h"

#include <algorithm>

#include "scheduler/sequence.h"

namespace tessera {
namespace {

constexpr float kDrafterPrior = 0.7F;
constexpr float kMinDrafterPrior = 0.25F;  // So that every sequence tries the drafter.
constexpr float kFadeWhileIdle = 0.998F;   // So that one that gave it up tries again.
constexpr float kTypicalFade =
    0.999F;                            // Likewise for a wide batch, where a draft must be likelier.
constexpr float kForcedChance = 0.9F;  // The model may spell the forced text otherwise.
// A sequence whose drafts wait for masks misses the next step, if others take one.
constexpr float kMinDeferredGain = 1.5F;

struct Guessed {
  DraftOffer offer;
  std::vector<Token> guess;
};

// The host knows a text that follows the last known token, but the steps in flight run ahead. It
// expects them to accept every draft, and to stay on that text.
template <class Chance>
Guessed from_text(const Sequence& seq, std::vector<Token> text, int most, Chance chance,
                  float chance_after_miss) {
  const int ahead = seq.samples_in_flight + seq.unverified;
  const int count = std::min(most, static_cast<int>(text.size()) - ahead);
  if (count <= 0) return {};
  float alive = 1;
  for (int i = 0; i < ahead; ++i) alive = alive * chance(i) + (1 - alive) * chance_after_miss;
  DraftOffer offer{count};
  for (int i = 0; i < count; ++i) offer.survival[i] = alive *= chance(ahead + i);
  text.erase(text.begin(), text.begin() + seq.samples_in_flight);
  return {offer, std::move(text)};
}

Guessed from_lookup(Sequence& seq, int most) {
  std::optional<Lookup>& lookup = seq.drafts.lookup;
  if (!lookup) {
    std::vector<Token> prompt(seq.tokens.begin(), seq.tokens.begin() + seq.prompt_length);
    for (const PromptImage& image : seq.request->images)
      std::fill_n(prompt.begin() + image.position, image.tokens, Lookup::kSeparator);
    lookup.emplace(seq.request->prediction, prompt);
    for (const Token token : std::span(seq.tokens).subspan(seq.prompt_length)) lookup->add(token);
  }
  return from_text(
      seq, lookup->continuation(seq.samples_in_flight + seq.unverified + most), most,
      [&](int index) { return lookup->chance(index); }, lookup->chance_after_miss());
}

Guessed from_grammar(const Sequence& seq, int most) {
  if (!seq.matcher || !seq.matcher->ready()) return {};
  return from_text(seq, seq.matcher->forced(), most, [](int) { return kForcedChance; }, 0);
}

}  // namespace

DraftOffer Speculator::offer(Sequence& seq, int decodes) const {
  int most = std::min(seq.draft_capacity(limits_.retention), limits_.max_drafts);
  const bool defers = most > 0 && seq.needs_mask(most);
  if (defers) most = std::min(most, kMaxDeferredDrafts);
  if (most == 0) return {};

  Guessed best{from_drafter(seq, most)};
  const auto worth = [&, alone = costs_.cost(1)](const DraftOffer& own) {
    return own.count == 0 ? 0 : plan_drafts({&own, 1}, most, alone, limits_).speedup;
  };
  const auto consider = [&](Guessed other) {
    if (other.offer.count > 0 && (best.offer.count == 0 || worth(other.offer) > worth(best.offer)))
      best = std::move(other);
  };
  if (limits_.drafting.lookup) {
    consider(from_lookup(seq, most));
    consider(from_grammar(seq, most));
  }
  const bool fixed = limits_.drafting.min_drafts >= limits_.max_drafts;
  if (defers && decodes > 1 && !fixed && best.offer.expected_tokens() < kMinDeferredGain) return {};
  seq.drafts.neural = best.offer.neural;
  seq.drafts.guess = std::move(best.guess);
  return best.offer;
}

DraftOffer Speculator::from_drafter(const Sequence& seq, int most) const {
  if (!limits_.drafting.neural) return {};
  if (const int block = limits_.drafting.block_drafts; block > 0) most = std::min(most, block);
  DraftOffer offer{.count = most, .neural = true};
  float chance = std::max(typical_.estimate(kDrafterPrior), kMinDrafterPrior);
  float alive = 1;
  for (int i = 0; i < most; ++i) {
    chance = seq.drafts.acceptance[i].estimate(chance);
    offer.survival[i] = alive *= chance;
  }
  return offer;
}

void Speculator::add_token(Sequence& seq, Token token) const {
  if (seq.drafts.lookup) seq.drafts.lookup->add(token);
  seq.drafts.rare_tokens.add(token >= limits_.drafting.frequent_tokens);
}

void Speculator::observe(Sequence& seq, int drafts, int accepted) {
  const int tried = std::min(drafts, accepted + 1);
  if (tried > 0)
    typical_.add(accepted > 0);
  else
    typical_.fade(kTypicalFade);
  for (int i = 0; i < limits_.max_drafts; ++i) {
    if (i < tried)
      seq.drafts.acceptance[i].add(i < accepted);
    else
      seq.drafts.acceptance[i].fade(kFadeWhileIdle);
  }
}

}  // namespace tessera
