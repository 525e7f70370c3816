// The weights that a family asks for. Asking checks names and shapes; loading comes later, once the
// model is known to fit, and the handles keep their addresses throughout.
#pragma once

#include <cstddef>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <vector>

#include "kernels/device/device.h"
#include "kernels/moe/ops.h"
#include "models/loading/settings.h"
#include "models/loading/shard.h"
#include "models/placement.h"
#include "weights/model_files.h"

namespace tessera {

class HostTable;
class Quantiser;
struct RowRule;

// How a matrix that no file holds is made, as it loads.
struct Derivation {
  HostMatrix source;
  std::function<void(const HostMatrix& source, uint8_t* zeroed)> write;
};

struct MatrixWeight {
  int layer = 0;
  std::vector<HostMatrix> parts;  // Stacked, or else the gate and then the up projection.
  std::optional<Activation> gated;
  int blocks = 1;                         // More than one for a block-diagonal matrix.
  std::optional<TensorType> convert;      // What the parts become as they load.
  bool by_token = false;                  // It has a row for each token.
  bool precise = false;                   // HostMatrix::precise
  const MatrixWeight* tied_to = nullptr;  // Shared instead of loaded, if it is on the same device.
  bool of_drafter = false;
  bool resident = false;  // A family's own op reads it, so it is never offloaded or sharded.
  // Of a row-parallel matrix, whose result is one rank's term of a sum: which of the file's
  // `stored_cols` its part has.
  std::vector<Columns> inputs;
  int stored_cols = 0;
  std::vector<int> token_cuts;  // If ranks share out its tokens: see Shard::cuts().
  std::shared_ptr<Matrix> loaded;
  std::optional<Derivation> derivation;  // Its one part then has no data.

  bool is_row_parallel() const { return !inputs.empty(); }
};

struct ExpertWeight {
  int layer = 0;
  std::vector<HostExpert> parts;
  int top_k = 0;
  Activation activation;
  bool of_drafter = false;  // They then stay together.
  Columns held;             // Other ranks have the rest.
  std::unique_ptr<Experts> loaded;
  std::unique_ptr<Experts> remote;  // Those on the second device, if there are any.
  std::vector<float> biases;        // What those of `parts` point to.

  bool is_shard() const { return held.count < std::ssize(parts); }
};

template <class T>
struct ArrayWeight {
  int layer = 0;
  std::vector<T> values;
  Buffer loaded;
};

using VectorWeight = ArrayWeight<float>;
using TableWeight = ArrayWeight<int32_t>;

// Where an optional array is on its device.
template <class T>
const T* address_of(const ArrayWeight<T>* array) {
  return array == nullptr ? nullptr : static_cast<const T*>(array->loaded.get());
}

struct NormWeight {
  const VectorWeight* weight = nullptr;
  float eps = 0;

  Norm on_device() const { return {address_of(weight), eps}; }
};

// A matrix with this many rows, or a vector of this length.
struct Part {
  Name name;
  int64_t outputs = 0;
};

// The most columns that a rank gives to an all-reduce, and to an all-gather.
struct CollectiveWidths {
  int summed = 0;
  int gathered = 0;
};

// kFile is as the files store the weights, or as --quantize leaves them.
enum class Layouts : uint8_t { kFile, kGpu, kOffloaded };

// Bytes, in some Layouts.
struct WeightSizes {
  struct Layer {
    size_t bytes = 0;       // Without its experts.
    size_t read_bytes = 0;  // Of those, what every token reads.
    ExpertShape experts;
    size_t expert_bytes = 0;            // Of each.
    size_t offloaded_expert_bytes = 0;  // Likewise, in the host's memory.
  };
  // A matrix that may be offloaded.
  struct Movable {
    int layer = 0;
    size_t bytes = 0;
    size_t offloaded_bytes = 0;
    bool is_embedding = false;
  };

  std::vector<Layer> layers;  // The first has the embedding, and the last the output.
  size_t tied = 0;  // Tied embeddings, which the last layer loads again on another device.
  std::vector<Movable> movable;

  ExpertShape largest_experts() const;
};

class WeightSet {
 public:
  // `files` must live until load() has returned. `quantise` is refused unless they hold only
  // floats.
  explicit WeightSet(const ModelFiles& files, std::optional<TensorType> quantise = {},
                     Shard shard = {});

  bool has(const Name& name) const;
  bool has_any(const Name& prefix) const;
  const std::vector<int64_t>& shape_of(const Name& name) const { return require(name).shape; }
  int rows_of(const Name& name) const;
  bool identical(const Name& a, const Name& b) const;

  // What is asked for from here on goes to the device of this layer.
  void begin_layer(int layer) { layer_ = reads_drafter_ ? layer_ : layer; }
  // From here on, a drafter is read from `files`, and all of it goes with the present layer.
  void begin_drafter(const ModelFiles& files);
  // Cuts or pads the drafter's embedding and LM head to its target's vocabulary.
  void resize_drafter_vocabulary(int vocab);
  const MatrixWeight* matrix(int inputs, const std::vector<Part>& stacked);
  const MatrixWeight* stack(std::vector<HostMatrix> parts);  // Of rows from take().
  const MatrixWeight* gated_matrix(int inputs, const Part& gate, const Part& up,
                                   Activation activation = {});
  const MatrixWeight* gated_stack(std::vector<HostMatrix> gate_and_up, Activation activation = {});
  // For Device::load_diagonal(). `inputs` is the width of one block.
  const MatrixWeight* diagonal_matrix(int inputs, const Part& part, int blocks);
  // The same for rows from take(), or else for those that `derivation` makes.
  const MatrixWeight* diagonal_stack(HostMatrix rows, int blocks,
                                     std::optional<Derivation> derivation = {});
  // Where rounding the input to int8 would cost the model too much: see HostMatrix::precise.
  const MatrixWeight* precise_matrix(int inputs, const std::vector<Part>& stacked);
  const MatrixWeight* precise_stack(std::vector<HostMatrix> parts);
  // For routers, whose results decide a choice: it holds floats, whatever the file or `quantise`
  // say.
  const MatrixWeight* float_matrix(int inputs, const std::vector<Part>& stacked);
  // Marks a matrix that an op other than a GEMM will read.
  const MatrixWeight* resident(const MatrixWeight* matrix);
  // The embedding or the LM head, with a row for each token. It is never quantised below Q8_0.
  const MatrixWeight* token_matrix(int inputs, const Part& part);
  // The embedding as this layer's LM head.
  const MatrixWeight* tied_to(const MatrixWeight& embedding);
  const VectorWeight* vector(const std::vector<Part>& joined);
  const VectorWeight* constant(std::vector<float> values);
  // As constant(), but counted as parameters.
  const VectorWeight* learned(std::vector<float> values);
  std::vector<float> read_vector(const Part& part);
  std::vector<int64_t> read_integers(const Part& part);  // Of I64.

  // Shapes are outermost first: the reverse of GGUF's order.
  const VectorWeight* array(const Name& name, const std::vector<int64_t>& shape);  // As f32.
  std::vector<float> read_array(const Name& name, const std::vector<int64_t>& shape);
  // An I32 tensor of indices, each of which must be from 0 to `count` - 1.
  const TableWeight* table(const Name& name, const std::vector<int64_t>& shape, int count);
  const TableWeight* constant_table(std::vector<int32_t> values);
  // A tensor's rows, for experts(). models/layers/moe.h knows their names.
  HostMatrix take(const Name& name, const std::vector<int64_t>& shape);
  // The parts' rows, from tensors of their own, or from `merged` if the files have that.
  std::vector<HostMatrix> take_parts(int inputs, const std::vector<Part>& parts,
                                     const Name& merged);
  // Call it before reading the bytes of a matrix from take(): see StoredTensor::source.
  void make_readable(const HostMatrix& matrix, cpu::ThreadPool* pool = nullptr) const;
  // `biases` has each expert's in turn, if they have any.
  const ExpertWeight* experts(std::vector<HostExpert> parts, int top_k, Activation activation,
                              std::vector<float> biases = {});
  // Stacks tensors of `cols` columns, with any types and numbers of rows, for this layer alone. It
  // takes no memory, and must be listed in ModelShape::host_tables.
  const HostTable* host_table(const std::vector<Name>& stacked, int cols, const RowRule& rule);

  // Tensor parallelism. A family asks for whole weights, and then cuts them down to its shard. With
  // one rank these change nothing. Experts are shared out without being asked.
  const Shard& shard() const { return shard_; }
  void shard_outputs(const MatrixWeight* handle, const std::vector<Columns>& runs);
  // Step then sums the ranks' results. The matrix must have one part.
  void shard_inputs(const MatrixWeight* handle, std::vector<Columns> runs);
  // `qkv` may lack v, or both k and v.
  void shard_attention(const HeadShard& heads, const MatrixWeight* qkv, const MatrixWeight* out,
                       const VectorWeight* bias = nullptr);
  // Unless it is too narrow. `gate_up` may lack the gate.
  void shard_ffn(const MatrixWeight* gate_up, const MatrixWeight* down);
  void shard_vocabulary();  // Of each token_matrix() that is not resident(), once all are known.
  CollectiveWidths collective_widths() const;

  // A tensor that nobody asked for might change the result, so it is refused unless skipped by
  // name.
  void skip(const Name& name);
  void skip_all(const Name& prefix);
  void refuse_leftovers() const;

  int64_t parameters() const;
  size_t bytes() const;
  // What a token reads of the model's layers, or of the drafter's.
  size_t bytes_per_token(bool drafter) const;
  WeightSizes sizes(Layouts layouts = Layouts::kFile) const;
  // There is a device for each row of `placement`, and an `offload` if that has weights for one.
  // `threads` is as -t gives them.
  void load(const Placement& placement, std::span<const std::unique_ptr<Device>> devices,
            int threads, Offload* offload = nullptr);
  void load(Device& device, int threads);  // All of it.

 private:
  void load_on(const Placement& placement, const std::vector<Device*>& devices, int threads,
               Offload* offload);
  void refuse_quantised() const;
  void forget_files();
  void release_repacked() const;
  const StoredTensor& require(const Name& name) const;
  const StoredTensor& claim(const Name& name, const std::vector<int64_t>& shape);
  std::optional<TensorType> quantised_type(int inputs) const;
  size_t expert_bytes(const ExpertWeight& experts, Layouts layouts) const;  // Of each.
  std::unique_ptr<Experts> load(const ExpertWeight& experts, const std::vector<bool>& held,
                                WeightLoader& loader, Quantiser& quantiser) const;
  bool is_movable(const MatrixWeight& matrix) const;

  const ModelFiles* files_;  // Those being read: the model's, or then the drafter's.
  const ModelFiles* model_files_;
  std::optional<TensorType> quantise_;
  Shard shard_;
  int layer_ = 0;
  bool reads_drafter_ = false;
  std::deque<MatrixWeight> matrices_;
  std::deque<ExpertWeight> experts_;
  std::deque<VectorWeight> vectors_;
  std::deque<TableWeight> tables_;
  std::vector<std::shared_ptr<const HostTable>> host_tables_;
  int64_t learned_vector_values_ = 0;  // Constants are not parameters.
  std::set<const StoredTensor*> accounted_for_;
};

}  // namespace tessera
