#include "models/drafters/target.h"

#include <utility>

#include "weights/file.h"

namespace tessera {

void require_same(const Settings& settings, const Name& key, int targets) {
  if (const int own = settings.count(key, targets); own != targets)
    settings.reject(key, fmt::format("is {}, and the model's is {}: this drafter belongs to "
                                     "another model",
                                     own, targets));
}

TokenTables read_token_tables(WeightSet& weights, const TokenTables& target, int vocab,
                              const Name& embedding, const Name& output) {
  const int width = target.embedding->parts.front().cols;
  TokenTables own = target;
  if (weights.has(output)) own.output = weights.token_matrix(width, {output, vocab});
  if (weights.has(embedding))
    own.embedding = weights.token_matrix(width, {embedding, vocab});
  else  // The drafter is on the device of the LM head.
    own.embedding = target.output->tied_to ? target.output : weights.tied_to(*target.embedding);
  return own;
}

std::vector<int> read_taps(const Settings& settings, const Family& target, const Name& key,
                           int offset, std::vector<int> otherwise) {
  constexpr size_t kMaxTaps = 16;
  const ModelShape& shape = target.shape();
  if (target.token_tables().embedding == nullptr)
    refuse(settings.path(), "this drafter reads a model's layers, and cannot read those of {}",
           shape.family);
  std::vector<int> taps = std::move(otherwise);
  if (settings.has(key) || taps.empty()) {
    taps = settings.counts(key);
    for (int& layer : taps) layer += offset;
  }
  if (taps.empty() || taps.size() > kMaxTaps)
    settings.reject(key, fmt::format("must list 1 to {} layers", kMaxTaps));
  // Most rows of a prompt stop there.
  const int last = shape.last_layer_with_state();
  for (const int layer : taps)
    if (layer < 0 || layer > last)
      settings.reject(key,
                      fmt::format("asks for the input of layer {}, and a drafter can read this "
                                  "model's layers 0 to {}",
                                  layer, last));
  return taps;
}

}  // namespace tessera
