// What a family's layers are written in: the device's ops, over memory that was set aside once.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "kernels/device.h"
#include "models/family.h"
#include "models/weight_set.h"

namespace tessera {

// The memory in which a step's values live.
struct Workspace {
  // For steps of up to `rows` tokens, whose logits are taken `logit_rows` at a time.
  Workspace(Device& device, const ModelShape& shape, int rows, int logit_rows);
  static size_t bytes(const Device& device, const ModelShape& shape, int rows, int logit_rows);

  Buffer residual, gathered, projection, logits;
  std::array<Buffer, 2> operands;
};

// A step's inputs, in device memory.
struct StepInputs {
  int rows = 0;
  const Token* tokens = nullptr;  // As Device::embed() takes them, with `chosen`.
  const Token* chosen = nullptr;
  int needed = 0;                        // How many rows need logits.
  const int32_t* needed_rows = nullptr;  // Which, in rising order.
};

// HeadTransform, in terms of weights that need not be loaded yet.
struct HeadWeights {
  const VectorWeight* bias = nullptr;
  NormWeight q_norm, k_norm;
  const VectorWeight* frequencies = nullptr;
  RopePairs pairs = RopePairs::kSplit;
  float rope_gain = 1;
};

// A Tensor from project() or logits() lasts until the next call of that method. An Operand lasts
// until two more have been made.
class Step {
 public:
  Step(Device& device, const ModelShape& shape, const Workspace& workspace, const Batch& batch,
       const StepInputs& inputs)
      : device_(device), shape_(shape), workspace_(workspace), batch_(batch), inputs_(inputs) {}

  // For the runner, before each layer.
  void enter_layer(int index, KvLayer cache);

  Tensor embed(const MatrixWeight& table);
  Normed rms_norm(Tensor x, const NormWeight& norm);       // Computed by the product that takes it.
  Tensor project(const Normed& x, const MatrixWeight& w);  // x w^T
  void add_projection(Tensor sum, Operand x, const MatrixWeight& w);  // sum += x w^T
  Operand gated_linear(const Normed& x, const MatrixWeight& w);
  Operand rotate_and_cache(Tensor qkv, const HeadWeights& heads);  // Gives the queries.
  Operand attention(Operand queries, float scale);
  Tensor logits(const Normed& x, const MatrixWeight& w);

  // The last layer's output is read only for logits, which most of a prompt's rows do not need.
  // So a layer may stop once its state is written if no output is needed, and must pass its rows
  // through needed_rows() once they no longer interact.
  bool output_is_needed() const { return !last_layer_ || inputs_.needed > 0; }
  Tensor needed_rows(Tensor x);

 private:
  Operand next_operand(int rows, int cols);

  Device& device_;
  const ModelShape& shape_;
  const Workspace& workspace_;
  const Batch& batch_;
  StepInputs inputs_;
  KvLayer cache_;
  bool last_layer_ = false;
  size_t operands_made_ = 0;
};

}  // namespace tessera
