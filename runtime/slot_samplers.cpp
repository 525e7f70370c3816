#include "runtime/slot_samplers.h"

#include <algorithm>

namespace tessera {

SlotSamplers::SlotSamplers(Device& device, const RunnerLimits& limits)
    : device_(device),
      vocab_(limits.vocab),
      rows_(limits.slots),
      pending_memory_(device.allocate(PendingTokens::bytes(limits))),
      bias_(device.allocate(sizeof(float) * limits.slots * vocab_)),
      counts_(device.allocate(sizeof(int32_t) * limits.slots * vocab_)),
      last_seen_(device.allocate(sizeof(int32_t) * limits.slots * vocab_)),
      deferred_(device.allocate(sizeof(float) * limits.slots * vocab_)),
      masks_(device.allocate(sizeof(uint32_t) * limits.slots * mask_words(limits.vocab))),
      pending_(limits, pending_memory_.get()) {
  device.zero(pending_.data(), pending_.bytes());
}

size_t SlotSamplers::bytes(const RunnerLimits& limits) {
  const size_t each = 2 * (sizeof(float) + sizeof(int32_t)) * limits.vocab +
                      sizeof(uint32_t) * mask_words(limits.vocab);
  return PendingTokens::bytes(limits) + each * limits.slots;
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
  row.chosen = pending_.tokens(slot);
  row.position = pending_.position(slot);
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

// The random draw depends only on the seed and position, so pre-emption does not change a reply.
SampleRow SlotSamplers::sampling_row(int slot, int position) const {
  SampleRow row = rows_[slot];
  row.draw = position;
  return row;
}

SampleRow SlotSamplers::verifying_row(int slot, int drafts) const {
  SampleRow row = rows_[slot];
  row.drafts = drafts;
  return row;
}

SampleRow SlotSamplers::scoring_row(int slot, Token known) const {
  SampleRow row{{.logprobs = std::max(rows_[slot].logprobs, 0)}};
  row.forced = known;
  return row;
}

void SlotSamplers::defer(int slot, const float* logits) {
  device_.copy(static_cast<float*>(deferred_.get()) + slot * vocab_, logits,
               vocab_ * sizeof(float));
}

SampleRow SlotSamplers::resume(const DeferredSample& sample, float* logits) {
  device_.copy(logits, static_cast<const float*>(deferred_.get()) + sample.slot * vocab_,
               vocab_ * sizeof(float));
  uint32_t* mask = static_cast<uint32_t*>(masks_.get()) + sample.slot * sample.allowed.size();
  device_.upload(mask, sample.allowed.data(), sample.allowed.size_bytes());
  SampleRow row = sampling_row(sample.slot, sample.position);
  row.allowed = mask;
  return row;
}

}  // namespace tessera
