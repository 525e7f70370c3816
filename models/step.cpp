#include "models/step.h"

namespace tessera {
namespace {

size_t tensor_bytes(int rows, int cols) { return sizeof(float) * rows * cols; }

Tensor tensor_in(const Buffer& buffer, int rows, int cols) {
  return {static_cast<float*>(buffer.get()), rows, cols};
}

}  // namespace

Workspace::Workspace(Device& device, const ModelShape& shape, int rows, int logit_rows)
    : residual(device.allocate(tensor_bytes(rows, shape.residual_width))),
      gathered(device.allocate(tensor_bytes(rows, shape.residual_width))),
      projection(device.allocate(tensor_bytes(rows, shape.projection_width))),
      logits(device.allocate(tensor_bytes(logit_rows, shape.vocab))) {
  for (Buffer& operand : operands)
    operand = device.allocate(device.operand_bytes(rows, shape.operand_width));
}

size_t Workspace::bytes(const Device& device, const ModelShape& shape, int rows, int logit_rows) {
  return 2 * tensor_bytes(rows, shape.residual_width) + tensor_bytes(rows, shape.projection_width) +
         tensor_bytes(logit_rows, shape.vocab) +
         2 * device.operand_bytes(rows, shape.operand_width);
}

void Step::enter_layer(int index, KvLayer cache) {
  cache_ = cache;
  last_layer_ = index == shape_.layers - 1;
}

Operand Step::next_operand(int rows, int cols) {
  return {workspace_.operands[operands_made_++ % workspace_.operands.size()].get(), rows, cols};
}

Tensor Step::embed(const MatrixWeight& table) {
  const Tensor out = tensor_in(workspace_.residual, inputs_.rows, table.loaded->cols());
  device_.embed(*table.loaded, inputs_.tokens, inputs_.chosen, 1, out);
  return out;
}

Normed Step::rms_norm(Tensor x, const NormWeight& norm) {
  return {x, norm.on_device(), next_operand(x.rows, x.cols)};
}

Tensor Step::project(const Normed& x, const MatrixWeight& w) {
  const Tensor out = tensor_in(workspace_.projection, x.room.rows, w.loaded->rows());
  device_.normed_linear(x, *w.loaded, out);
  return out;
}

void Step::add_projection(Tensor sum, Operand x, const MatrixWeight& w) {
  device_.linear(x, *w.loaded, sum, Write::kAdd);
}

Operand Step::gated_linear(const Normed& x, const MatrixWeight& w) {
  const Operand out = next_operand(x.room.rows, w.loaded->rows());
  device_.normed_gated_linear(x, *w.loaded, out);
  return out;
}

Operand Step::rotate_and_cache(Tensor qkv, const HeadWeights& heads) {
  const HeadTransform transform{.bias = address_of(heads.bias),
                                .q_norm = heads.q_norm.on_device(),
                                .k_norm = heads.k_norm.on_device(),
                                .frequencies = address_of(heads.frequencies),
                                .pairs = heads.pairs,
                                .rope_gain = heads.rope_gain};
  const Operand queries = next_operand(qkv.rows, shape_.heads.heads * shape_.heads.size);
  device_.rotate_and_cache(qkv, transform, batch_, cache_, queries);
  return queries;
}

Operand Step::attention(Operand queries, float scale) {
  const Operand out = next_operand(queries.rows, queries.cols);
  device_.attention(queries, {scale}, batch_, cache_, out);
  return out;
}

Tensor Step::logits(const Normed& x, const MatrixWeight& w) {
  const Tensor out = tensor_in(workspace_.logits, x.room.rows, w.loaded->rows());
  device_.normed_linear(x, *w.loaded, out);
  return out;
}

Tensor Step::needed_rows(Tensor x) {
  if (!last_layer_ || inputs_.needed == x.rows) return x;
  const Tensor out = tensor_in(workspace_.gathered, inputs_.needed, x.cols);
  device_.gather_rows(x, inputs_.needed_rows, out);
  return out;
}

}  // namespace tessera
