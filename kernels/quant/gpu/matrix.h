// Weights on a GPU. tiles.cuh describes the bytes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "kernels/device/device.h"
#include "kernels/device/gpu/activations.h"
#include "kernels/device/gpu/stream.h"

namespace tessera::gpu {

inline constexpr int kTileRows = 16;
inline constexpr int kPanelRows = 128;  // Segments are padded to this with zero weights.

enum class Layout : uint8_t {
  kF16,
  kQ8,
  kQ2,
  kQ4,
  kQ4Min,
  kQ5Min,
  kIq4,
  kQ2K,
  kQ3K,
  kQ4K,
  kQ6K,
  kIq2,
  kIqOctets,
  kIq3,
  kFp2,
  kFp3,
  kFp4,
  kMxfp4,
  kFp8,
};

// Codes that are read as subnormal halves count 2^-24 each, so their scales are boosted by as much
// of 2^24 as f16 has room for. The weights then come out divided by `unit`. All are powers of two.
struct Boost {
  uint16_t first = 0x3c00, second = 0x3c00;  // As f16. Their product multiplies the scales,
  uint16_t offset = 0x3c00;                  // and this the offsets.
  float unit = 1;
  float largest_scale = 0;  // So far.

  void cover(float scale);
};

// Consecutive rows of a matrix that share a layout.
struct Segment {
  uint8_t* data = nullptr;
  int strip_bytes = 0;  // A strip is kTileRows whole rows.
  int rows = 0;
  int first_row = 0;  // In the matrix.
  int col_tiles = 0;
  Layout layout = Layout::kF16;
  TensorType type = TensorType::F16;  // The file's.
  uint16_t tile_bytes = 0;  // Some layouts leave out the planes that a type has no use for.
  bool precise = false;     // HostMatrix::precise
  uint32_t table[4] = {};   // If the type has a table of levels: see set_table().
  // In a block-diagonal matrix: the segment's blocks, which are whole panels if there are several,
  // and the tile of the input at which the first one starts.
  int blocks = 1;
  int first_tile = 0;
  Boost boost;
  float largest_weight = 0;  // A bound on their magnitudes.

  // Whether a kernel that can may round the input to int8.
  constexpr bool takes_bytes() const {
    return layout != Layout::kF16 && layout != Layout::kFp8 && !precise;
  }
  constexpr int panels() const { return ceil_div(rows, kPanelRows); }
  constexpr int strips() const { return panels() * (kPanelRows / kTileRows); }
  // The tile of the input that meets a panel's first.
  constexpr int input_tile(int panel) const {
    return first_tile + (blocks == 1 ? 0 : panel * blocks / panels() * col_tiles);
  }
  constexpr size_t bytes() const { return static_cast<size_t>(strips()) * strip_bytes; }
  constexpr uint8_t* strip(int index) const {
    return data + static_cast<size_t>(index) * strip_bytes;
  }
};

// As much of a matrix as a kernel needs to prefetch its first weights.
struct MatrixHead {
  Segment first;
  int strips = 0;  // Of all its segments.
};

// Every pass goes through the matrices in one order, so each remembers the one that last followed
// it.
struct MatrixLink {
  MatrixHead head;
  std::weak_ptr<MatrixLink> next;
};

class GpuMatrix final : public Matrix {
 public:
  enum class Kind : uint8_t {
    kPlain,
    kInterleaved,  // Gated: row 2i is the gate's row i and row 2i + 1 is up's.
    kGateThenUp,   // Gated, of two types: one segment each.
    kDiagonal,     // cols() is the width of a block.
  };

  static std::unique_ptr<GpuMatrix> stacked(Device& device, Stream& stream,
                                            std::span<const HostMatrix> parts);
  static std::unique_ptr<GpuMatrix> gated(Device& device, Stream& stream, const HostMatrix& gate,
                                          const HostMatrix& up, Activation activation);
  static std::unique_ptr<GpuMatrix> diagonal(Device& device, Stream& stream, const HostMatrix& rows,
                                             int blocks);

  using Matrix::Matrix;

  size_t bytes() const override;
  Kind kind() const { return kind_; }
  std::span<const Segment> segments() const { return segments_; }
  // If gated: a power of two, at least the largest |gate row| * |up row|, in L2 norms.
  float gain() const { return gain_; }
  Activation activation() const { return activation_; }
  const std::shared_ptr<MatrixLink>& link() const { return link_; }

  // Frees the tiles. From now on, whoever runs an op first puts them at `to`, which has bytes().
  void relocate(uint8_t* to);

 private:
  void add_segment(Device& device, TensorType type, int rows);
  void measure_gain(Device& device, Stream& stream);

  Kind kind_ = Kind::kPlain;
  std::vector<Segment> segments_;
  std::vector<Buffer> storage_;
  float gain_ = 0;
  Activation activation_;
  std::shared_ptr<MatrixLink> link_ = std::make_shared<MatrixLink>();
};

// Tiles hold weights and scales as f16. Throws if they cannot stand for a matrix of this type whose
// weights reach `bound`.
void require_f16_range(const HostMatrix& matrix, float bound);

// repack.cu

Layout layout_for(TensorType type);
// Sets `tile_bytes` and `strip_bytes`, from the type, the layout and the width.
void measure(Segment& segment);

// Rows in a file's format, in device memory. With `odd_rows`, the two arrays alternate.
struct FileRows {
  TensorType type = TensorType::F32;
  const uint8_t* rows = nullptr;
  const uint8_t* odd_rows = nullptr;
  size_t row_bytes = 0;
  int count = 0;
  int cols = 0;
};

// Bounds on the magnitudes of the weights in even and in odd rows. Where the file itself has an
// infinity or a NaN, that is left out: it fails only the requests that meet it, as on the CPU.
struct WeightBounds {
  float even = 0, odd = 0;
  float scale = 0;  // Of any group or f16 factor of one, if the layout takes a Boost.
};

// Raises `bounds`, which is on the device, to cover these rows.
void repack(Stream& stream, const FileRows& from, const Segment& to, int first_strip,
            WeightBounds* bounds);
void row_l2_norms(Stream& stream, const Segment& segment, float* l2_norms);
void embed(Stream& stream, const Segment& table, const EmbedOp& op);

}  // namespace tessera::gpu
