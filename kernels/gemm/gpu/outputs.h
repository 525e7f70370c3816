// The epilogues that the GEMM ops ask for.
#pragma once

#include "kernels/gemm/gpu/gemm.h"

namespace tessera::gpu {

inline Output plain_output(Tensor out, Write write) {
  return {write == Write::kAdd ? Output::Mode::kAdd : Output::Mode::kStore, out.data, out.cols};
}

inline Output gated_output(const GpuMatrix& w, Activations out) {
  return {.mode = Output::Mode::kGated,
          .gated = HalfRows::of(out),
          .gain = w.gain(),
          .activation = w.activation()};
}

}  // namespace tessera::gpu
