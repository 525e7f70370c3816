// What all vision encoders share: their memory, and the way from bytes to rows of patches.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "models/step/step.h"
#include "models/vision/reader.h"

namespace tessera::vision {

// For each patch, the rows of a table of position embeddings that it sums, with their weights.
struct PositionTerms {
  static constexpr int kMaxPerPatch = 4;

  std::vector<int32_t> rows;
  std::vector<float> weights;

  void add(int row, float weight = 1) {
    rows.push_back(row);
    weights.push_back(weight);
  }
};

// What a pixel's channels become: (byte / 255 - mean) / deviation
struct PixelNorm {
  std::vector<float> mean, deviation;
};

class Tower : public VisionModel {
 public:
  ~Tower() override;

  const VisionShape& shape() const final { return shape_; }
  ImageLayout layout(ImageSize size) const final;
  Patches prepare(const Image& image) const override;
  size_t device_bytes(Device& device) const final;
  void load(Device& device, int threads) final;
  Tensor encode(const Patches& patches) final;

 protected:
  // Some tiles of one size, which go through the encoder together.
  struct Pass {
    ImageSize tile;
    std::vector<PatchPlace> places;  // Of each row.
    Tensor pixels;                   // In the step's projection.
    Tensor out;                      // A row for each token.
  };

  Tower(Reader& reader, ResizeFilter filter);

  virtual ImageLayout lay_out(ImageSize size) const = 0;
  virtual ImageSize resized(ImageSize size) const = 0;
  virtual void forward(Step& s, const Pass& pass) const = 0;

  // A family's constructor ends with this, once it has set the members below.
  void finish(Reader& reader, const PixelNorm& norm);

  // For forward().
  Tensor embed_patches(Step& s, Tensor pixels, const Linear& w) const;  // Gives a residual stream.
  void add_positions(Step& s, Tensor x, const VectorWeight* table,
                     const PositionTerms& terms) const;
  // Uploads the coordinates of a GridRope.
  const int32_t* rope_coordinates(Step& s, std::span<const PatchPlace> places) const;
  // Each token's patches side by side, without a copy.
  Tensor merged(Tensor x) const;
  // The mean of each token's patches, as a new residual stream.
  Tensor pooled(Step& s, Tensor x) const;

  VisionShape shape_;
  ModelShape step_shape_;
  Patching patching_;
  ResizeFilter filter_;

 private:
  struct Memory;

  int tile_rows() const { return shape_.max_tile_tokens * patching_.per_token(); }
  void encode_pass(ImageSize tile, int tiles, const uint8_t* pixels, Tensor out);

  std::shared_ptr<TowerWeights> weights_;
  BatchLimits limits_;
  const VectorWeight *pixel_scale_ = nullptr, *pixel_bias_ = nullptr, *pool_weights_ = nullptr;
  const TableWeight* pool_rows_ = nullptr;
  WorkspaceId bytes_, term_rows_, term_weights_, coordinates_, out_;
  std::unique_ptr<Memory> memory_;
};

// The image processor's, which by default is a half for both.
PixelNorm read_pixel_norm(const Reader& reader);

std::unique_ptr<VisionModel> read_smolvlm(Reader& reader);
std::unique_ptr<VisionModel> read_gemma3(Reader& reader);
std::unique_ptr<VisionModel> read_qwen(Reader& reader);
std::unique_ptr<VisionModel> read_gemma4(Reader& reader);
std::unique_ptr<VisionModel> read_gemma4_unified(Reader& reader);

}  // namespace tessera::vision
