// WeightSet's part in tensor parallelism: it cuts the weights that a family has asked for whole.
#include <algorithm>

#include "models/loading/weight_set.h"
#include "weights/file.h"

namespace tessera {
namespace {

constexpr int kLeastBlock = 32;  // Also of floats, which --quantize may turn into blocks.

// The handle that a family holds is const.
template <class Weight>
Weight& find_own(std::deque<Weight>& all, const Weight* handle) {
  return *std::ranges::find(all, handle, [](const Weight& own) { return &own; });
}

int rows_in(const MatrixWeight& matrix) {
  int rows = 0;
  for (const HostMatrix& part : matrix.parts) rows += part.rows;
  return rows;
}

}  // namespace

void WeightSet::shard_inputs(const MatrixWeight* handle, std::vector<Columns> runs) {
  const HostMatrix whole = handle->parts.front();
  int cols = 0;
  for (const Columns run : runs) cols += run.count;
  if (cols == whole.cols) return;
  const TypeTraits traits = traits_of(handle->convert.value_or(whole.type));
  for (const Columns run : runs)
    if (run.first % traits.block_weights != 0 || run.count % traits.block_weights != 0)
      refuse(files_->path(),
             "{} devices cannot share layer {}: one would get {} columns of a {} matrix, whose "
             "blocks have {}; use fewer, or -sm layer",
             shard_.ranks(), layer_, run.count, traits.name, traits.block_weights);
  MatrixWeight& matrix = find_own(matrices_, handle);
  matrix.stored_cols = whole.cols;
  matrix.inputs = std::move(runs);
  matrix.parts.front().cols = cols;
}

void WeightSet::shard_outputs(const MatrixWeight* handle, const std::vector<Columns>& runs) {
  if (shard_.ranks() == 1) return;
  MatrixWeight& matrix = find_own(matrices_, handle);
  const int rows_each = rows_in(matrix) / matrix.blocks;
  matrix.parts = select_rows(matrix.parts, runs);
  if (matrix.blocks > 1) matrix.blocks = rows_in(matrix) / rows_each;
}

void WeightSet::shard_attention(const HeadShard& heads, const MatrixWeight* qkv,
                                const MatrixWeight* out, const VectorWeight* bias) {
  if (shard_.ranks() == 1) return;
  const HeadShape whole = heads.whole;
  std::vector<Columns> runs = {heads.queries};
  for (int first = whole.heads * whole.size; first < rows_in(*qkv);
       first += whole.kv_heads * whole.size)
    runs.push_back(heads.keys.after(first));
  shard_outputs(qkv, runs);
  if (bias != nullptr) find_own(vectors_, bias).values = select_rows(bias->values, runs);
  shard_inputs(out, {heads.queries});
}

void WeightSet::shard_ffn(const MatrixWeight* gate_up, const MatrixWeight* down) {
  const HostMatrix whole = down->parts.front();
  const Columns own =
      shard_.part_or_all(whole.cols, std::max(traits_of(whole.type).block_weights, kLeastBlock));
  shard_outputs(gate_up, {own, own.after(whole.cols)});
  shard_inputs(down, {own});
}

void WeightSet::shard_vocabulary() {
  constexpr int kUnit = 128;  // A GEMM can stop short at these.
  for (MatrixWeight& matrix : matrices_) {
    if (!matrix.by_token || matrix.resident) continue;
    const int tokens = rows_in(matrix);
    matrix.token_cuts = shard_.cuts(tokens, kUnit);
    shard_outputs(&matrix, {shard_.part_or_all(tokens, kUnit)});
  }
}

CollectiveWidths WeightSet::collective_widths() const {
  CollectiveWidths widths;
  for (const MatrixWeight& matrix : matrices_) {
    const HostMatrix& part = matrix.parts.front();
    if (matrix.is_row_parallel()) widths.summed = std::max(widths.summed, part.rows);
    if (matrix.token_cuts.empty()) continue;
    widths.summed = std::max(widths.summed, part.cols);
    widths.gathered = std::max(widths.gathered, rows_in(matrix));
  }
  for (const ExpertWeight& experts : experts_)
    widths.summed = std::max(widths.summed, experts.parts.front().down.rows);
  return widths;
}

}  // namespace tessera
