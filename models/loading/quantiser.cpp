#include "models/loading/quantiser.h"

#include <algorithm>
#include <cstring>

#include "kernels/device/host.h"
#include "kernels/quant/quantise.h"

namespace tessera {

Quantiser::Quantiser(int threads) : pool_(threads > 0 ? threads : cpu::Host().cores()) {}

std::vector<HostMatrix> Quantiser::convert(std::span<const HostMatrix> parts, TensorType type) {
  std::vector<HostMatrix> converted;
  size_t total = 0;
  for (const HostMatrix& part : parts)
    total += converted.emplace_back(HostMatrix{type, part.rows, part.cols}).bytes();
  bytes_.resize(std::max(bytes_.size(), total));
  uint8_t* next = bytes_.data();
  for (size_t i = 0; i < parts.size(); ++i) {
    encode(parts[i], type, next);
    converted[i].data = next;
    next += converted[i].bytes();
  }
  return converted;
}

void Quantiser::encode(const HostMatrix& from, TensorType type, uint8_t* to) {
  constexpr int kRun = 16;
  const size_t row_bytes = HostMatrix{type, from.rows, from.cols}.row_bytes();
  std::vector<std::vector<float>> rows(pool_.threads(), std::vector<float>(from.cols));
  pool_.run((from.rows + kRun - 1) / kRun, [&](int run, int thread) {
    for (int row = run * kRun; row < std::min(from.rows, (run + 1) * kRun); ++row) {
      decode_row(from, row, rows[thread].data());
      if (type == TensorType::F32)
        std::memcpy(to + row * row_bytes, rows[thread].data(), row_bytes);
      else
        encode_row(type, rows[thread], to + row * row_bytes);
    }
  });
}

}  // namespace tessera
