#include "models/drafters/stream_input.h"

#include <algorithm>

#include "weights/file.h"

namespace tessera {

StreamInput::StreamInput(const Settings& settings, WeightSet& weights, const Weights& own,
                         ModelShape& shape)
    : embedding_(own.embedding),
      embedding_norm_(own.embedding_norm),
      hidden_norm_(own.hidden_norm),
      idle_gates_(weights.constant(own.idle_gates)) {
  const int width = shape.hidden_size;
  join_ = weights.has(own.join) ? weights.matrix(2 * width, {{own.join, width}})
                                : read_halves(settings, weights, own, width);
  shape.reads_hidden = true;
  shape.role.name = "an MTP head";
  shape.layers.front().state_bytes = kept_hidden_bytes(kStreams * width);
  shape.projection_width = std::max(shape.projection_width, 2 * kStreams * width);
  shape.activation_width = std::max(shape.activation_width, 2 * width);
}

// A row is whole blocks of its type, so two rows side by side are a row too.
const MatrixWeight* StreamInput::read_halves(const Settings& settings, WeightSet& weights,
                                             const Weights& own, int width) {
  const HostMatrix left = weights.take(own.for_embedding, {width, width});
  const HostMatrix right = weights.take(own.for_hidden, {width, width});
  if (left.type != right.type)
    refuse(settings.path(), "tensors {} and {} must be of one type",
           quote(own.for_embedding.in(settings.format())),
           quote(own.for_hidden.in(settings.format())));
  for (const HostMatrix& half : {left, right}) weights.make_readable(half);
  joined_halves_.reserve(2 * left.bytes());
  for (int row = 0; row < width; ++row)
    for (const HostMatrix& half : {some_rows(left, row, 1), some_rows(right, row, 1)})
      joined_halves_.insert(joined_halves_.end(), half.data, half.data + half.bytes());
  return weights.stack({{left.type, width, 2 * width, joined_halves_.data()}});
}

Tensor StreamInput::run(Step& s, const HyperConnections& first_mix) const {
  const Tensor branch = first_mix.branch, gates = first_mix.gates;
  const int width = branch.cols, rows = kStreams * s.rows();
  const Tensor hidden = s.target_hidden();
  const Tensor joined{s.new_projection(2 * kStreams * width).data, rows, 2 * width};
  s.embed(*embedding_, 1, branch);
  s.device().run(MtpInputOp{branch,
                            embedding_norm_.on_device(),
                            hidden,
                            {},
                            hidden_norm_.on_device(),
                            s.batch(),
                            s.state(),
                            joined});
  if (hidden.data != nullptr) keep(s, hidden);

  const Tensor streams = s.new_residual(kStreams * width);
  for (int first = 0; first < rows; first += s.limits().rows) {
    const int count = std::min(rows - first, s.limits().rows);
    s.project(some_rows(joined, first, count), *join_,
              some_rows({streams.data, rows, width}, first, count));
  }
  const Slice for_every_row{address_of(idle_gates_), gates.rows, gates.cols, 0};
  s.device().run(CopyColumnsOp{for_every_row, {}, gates});
  return streams;
}

void StreamInput::keep(Step& s, Tensor streams) {
  s.device().run(KeepHiddenOp{streams, {}, s.batch(), s.state()});
}

}  // namespace tessera
