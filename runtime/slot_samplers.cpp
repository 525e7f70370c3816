#include "runtime/slot_samplers.h"

#include <algorithm>

#include "models/step/pooling.h"

namespace tessera {
namespace {

// A model that pools has only pending tokens, which every stage expects.
int sampling_slots(const RunnerLimits& limits) { return pools(limits.pooler) ? 0 : limits.slots; }

size_t deferred_rows(const RunnerLimits& limits) {
  return sampling_slots(limits) + (limits.max_drafts > 0 ? kDraftBuffers * kMaxDeferredDrafts : 0);
}

// For each slot: the history, the breakers' tails, and the breakers.
size_t dry_bytes(size_t vocab) {
  return sizeof(Token) * (kMaxDryTokens + DryBreakers::kMaxTailTokens) +
         sizeof(DryBreaker) * DryBreakers::most(vocab);
}

}  // namespace

SlotSamplers::SlotSamplers(Device& device, const RunnerLimits& limits)
    : device_(device),
      vocab_(limits.vocab),
      rows_(sampling_slots(limits)),
      pending_memory_(device.allocate(PendingTokens::bytes(limits))),
      bias_(device.allocate(sizeof(float) * rows_.size() * vocab_)),
      counts_(device.allocate(sizeof(int32_t) * rows_.size() * vocab_)),
      last_seen_(device.allocate(sizeof(int32_t) * rows_.size() * vocab_)),
      dry_(device.allocate(rows_.size() * dry_bytes(vocab_))),
      deferred_(device.allocate(sizeof(float) * deferred_rows(limits) * vocab_)),
      masks_(device.allocate(sizeof(uint32_t) * deferred_rows(limits) * mask_words(limits.vocab))),
      pending_(limits, pending_memory_.get()) {
  device.zero(pending_.data(), pending_.bytes());
}

size_t SlotSamplers::bytes(const RunnerLimits& limits) {
  const size_t slot =
      (sizeof(float) + 2 * sizeof(int32_t)) * limits.vocab + dry_bytes(limits.vocab);
  const size_t deferred =
      sizeof(float) * limits.vocab + sizeof(uint32_t) * mask_words(limits.vocab);
  return PendingTokens::bytes(limits) + slot * sampling_slots(limits) +
         deferred * deferred_rows(limits);
}

void SlotSamplers::start(int slot, const Sampling& sampling, KnownTokens known) {
  SampleRow& row = rows_.at(slot);
  const bool counted = sampling.presence_penalty != 0 || sampling.frequency_penalty != 0;
  const bool repeats_matter = sampling.repeat_penalty != 1 && sampling.repeat_last_n > 0;
  row = {sampling};
  row.logprobs = std::min(sampling.logprobs, kMaxTopLogprobs);
  if (!sampling.bias.empty()) row.bias = set_bias(slot, sampling);
  if (counted) row.counts = set_counts(slot, known.all.subspan(known.prompt_length));
  if (repeats_matter) row.last_seen = set_last_seen(slot, known.all);
  if (sampling.dry.multiplier > 0) set_up_dry(slot, sampling, known.all);
  row.chosen = pending_.tokens(slot);
  row.position = pending_.position(slot);
  row.accepted = pending_.accepted(slot);
}

const float* SlotSamplers::set_bias(int slot, const Sampling& sampling) {
  std::vector<float> dense(vocab_);
  for (const auto& [token, bias] : sampling.bias) dense.at(token) += bias;
  float* on_device = static_cast<float*>(bias_.get()) + slot * vocab_;
  device_.upload(on_device, dense.data(), vocab_ * sizeof(float));
  return on_device;
}

int32_t* SlotSamplers::set_counts(int slot, std::span<const Token> generated) {
  int32_t* on_device = static_cast<int32_t*>(counts_.get()) + slot * vocab_;
  if (generated.empty()) {
    device_.zero(on_device, vocab_ * sizeof(int32_t));
    return on_device;
  }
  std::vector<int32_t> dense(vocab_);
  for (const Token token : generated) ++dense.at(token);
  device_.upload(on_device, dense.data(), vocab_ * sizeof(int32_t));
  return on_device;
}

int32_t* SlotSamplers::set_last_seen(int slot, std::span<const Token> tokens) {
  std::vector<int32_t> dense(vocab_);
  for (int32_t seen = 0; const Token token : tokens) dense.at(token) = ++seen;
  int32_t* on_device = static_cast<int32_t*>(last_seen_.get()) + slot * vocab_;
  device_.upload(on_device, dense.data(), vocab_ * sizeof(int32_t));
  return on_device;
}

void SlotSamplers::set_up_dry(int slot, const Sampling& sampling, std::span<const Token> tokens) {
  SampleRow& row = rows_[slot];
  row.history =
      reinterpret_cast<Token*>(static_cast<std::byte*>(dry_.get()) + slot * dry_bytes(vocab_));
  std::vector<Token> ring(std::min<size_t>(tokens.size(), kMaxDryTokens));
  for (size_t i = tokens.size() - ring.size(); i < tokens.size(); ++i)
    ring[i % kMaxDryTokens] = tokens[i];
  device_.upload(row.history, ring.data(), sizeof(Token) * ring.size());
  if (!sampling.breakers) return;
  const auto& [heads, tails] = *sampling.breakers;
  Token* const own_tails = row.history + kMaxDryTokens;
  auto* const own_heads = reinterpret_cast<DryBreaker*>(own_tails + DryBreakers::kMaxTailTokens);
  if (!tails.empty()) device_.upload(own_tails, tails.data(), sizeof(Token) * tails.size());
  if (!heads.empty()) device_.upload(own_heads, heads.data(), sizeof(DryBreaker) * heads.size());
  row.breakers = own_heads;
  row.breaker_tails = own_tails;
  row.breaker_count = static_cast<int>(heads.size());
}

// The random draw depends only on the seed and position, so pre-emption does not change a reply.
// A drafter gets the same noise, and so tends to draw the same token.
SampleRow SlotSamplers::row(const Choice& choice) const {
  SampleRow row = rows_[choice.slot];
  switch (choice.kind) {
    case Choice::Kind::kDefer: return {};
    case Choice::Kind::kScore:
      row = {{.logprobs = std::max(row.logprobs, 0)}};
      row.forced = choice.known;
      break;
    case Choice::Kind::kSample: row.draw = choice.position; break;
    case Choice::Kind::kPropose:
      row.proposes = true;
      row.logprobs = -1;
      [[fallthrough]];
    case Choice::Kind::kVerify: row.drafts = choice.drafts;
  }
  return row;
}

size_t SlotSamplers::deferred_row(const Choice& choice) const {
  if (choice.drafts == 0) return choice.slot;
  return rows_.size() + (choice.draft_buffer * kMaxDeferredDrafts + choice.drafts - 1);
}

void SlotSamplers::defer(const Choice& choice, const float* logits) {
  device_.copy(static_cast<float*>(deferred_.get()) + deferred_row(choice) * vocab_, logits,
               vocab_ * sizeof(float));
}

SampleRow SlotSamplers::resume(const Choice& choice, std::span<const uint32_t> allowed,
                               float* logits) {
  device_.copy(logits, static_cast<const float*>(deferred_.get()) + deferred_row(choice) * vocab_,
               vocab_ * sizeof(float));
  uint32_t* mask = static_cast<uint32_t*>(masks_.get()) + deferred_row(choice) * allowed.size();
  device_.upload(mask, allowed.data(), allowed.size_bytes());
  SampleRow masked = row(choice);
  masked.allowed = mask;
  return masked;
}

}  // namespace tessera
