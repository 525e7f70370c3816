#include "models/drafters/vocabulary.h"

#include <algorithm>

#include "models/drafters/target.h"
#include "weights/file.h"

namespace tessera {
namespace {

// Each token's row of the head, or -1. GGUF lists ids, and safetensors each id less its row.
std::vector<int32_t> read_columns(const Settings& settings, WeightSet& weights, const Part& list,
                                  int vocab) {
  std::vector<int32_t> columns(vocab, -1);
  for (int row = 0; const int64_t entry : weights.read_integers(list)) {
    const int offset = settings.format() == FileFormat::kGguf ? 0 : row;
    if (entry < -offset || entry >= vocab - offset)
      refuse(settings.path(), "row {} of tensor d2t names none of the model's {} tokens", row,
             vocab);
    columns[entry + offset] = row++;
  }
  return columns;
}

}  // namespace

std::string drafter_root(const WeightSet& weights) {
  return weights.has({"", "model.fc.weight"}) ? "model." : "";
}

DraftVocabulary::DraftVocabulary(const Settings& settings, WeightSet& weights, const Family& target,
                                 ModelShape& shape)
    : size_(target.shape().vocab) {
  const int vocab = shape.vocab = size_;
  require_same(settings, {"", "vocab_size"}, vocab);
  const Name embedding{"token_embd.weight", drafter_root(weights) + "embed_tokens.weight"};
  const Name output{"output.weight", "lm_head.weight"}, list{"d2t", "d2t"};
  tables_ = read_token_tables(weights, target.token_tables(), vocab, embedding,
                              weights.has(list) ? Name{} : output);
  tables_.embedding_scale = static_cast<float>(
      settings.positive({"embedding_scale", "input_embedding_scale"}, tables_.embedding_scale));
  if (!weights.has(list)) return;
  size_ = weights.rows_of(list);
  tables_.output = weights.token_matrix(shape.hidden_size, {output, size_});
  columns_ = weights.constant_table(read_columns(settings, weights, {list, size_}, vocab));
  own_logits_ = shape.add_workspace([size = size_](Device&, BatchLimits most) {
    return sizeof(float) * std::max(most.spans, most.decode_rows) * size;
  });
}

Tensor DraftVocabulary::logits(Step& s, const Normed& x) const {
  if (columns_ == nullptr) return s.logits(x, *tables_.output);
  return s.project(x, *tables_.output, s.tensor(own_logits_, size_));
}

Tensor DraftVocabulary::by_token(Step& s, Tensor logits) const {
  if (columns_ == nullptr) return logits;
  const Tensor out = s.new_logits(logits.rows);
  s.device().run(MapVocabularyOp{logits, address_of(columns_), out});
  return out;
}

}  // namespace tessera
