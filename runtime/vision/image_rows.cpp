#include "runtime/vision/image_rows.h"

#include <algorithm>
#include <stdexcept>

#include "models/step/step.h"

namespace tessera {

void ImageWriter::embed(std::span<const ImageRows> images, Tensor x) {
  for (const auto& [row, count, first_token, image] : images)
    copy(*image, 0, first_token, some_rows(x, row, count));
}

void ImageWriter::add_deepstack(std::span<const ImageRows> images, int layers, Tensor x) {
  for (const auto& [row, count, first_token, image] : images) {
    for (int done = 0; done < count; done += spare_.rows) {
      const Tensor piece = some_rows(spare_, 0, std::min(spare_.rows, count - done));
      copy(*image, layers, first_token + done, piece);
      device_.run(AddOp{some_rows(x, row + done, piece.rows), piece});
    }
  }
}

void ImageWriter::copy(const EncodedImage& image, int level, int first_token, Tensor to) {
  if (image.hidden_size != to.cols) throw std::logic_error("an image is not as wide as the model");
  const float* const from = image.row(level, first_token);
  const size_t bytes = sizeof(float) * to.rows * to.cols;
  image.pinned ? port_->fetch(to.data, from, bytes) : device_.upload(to.data, from, bytes);
}

}  // namespace tessera
