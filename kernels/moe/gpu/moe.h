// The MoE's entry points for a GPU device.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "kernels/device/gpu/gpu_device.h"
#include "kernels/moe/gpu/expert_form.h"

namespace tessera::gpu {

struct GpuExperts final : Experts {
  using Experts::Experts;

  size_t bytes() const override { return held * expert_bytes(); }
  size_t expert_bytes() const;
  bool interleaved() const { return gate_up.size() == 1; }
  bool fuses_activation() const { return interleaved() && form.is_usual(); }  // In a grouped GEMM.
  std::vector<Segment> segments() const;  // Those of `gate_up`, and then `down`.

  // The same layer with memory for `count` experts at `to`, which the caller fills and numbers.
  std::unique_ptr<GpuExperts> relocated(uint8_t* to, int count) const;

  int held = 0;
  // Unless all are held: each expert's index among those that are, or else kNoExpert.
  Buffer numbering;
  std::vector<Segment> gate_up;  // As in a gated GpuMatrix.
  Segment down;
  float gain = 0;
  Activation activation;
  ExpertForm form;
  Buffer biases;  // Of those held. They stay where they are when the rest is relocated.
  std::vector<Buffer> storage;
};

// The first half of `op`: it also leaves the experts' input in its workspace. The routes last until
// the next MoE op has run.
Routes route_moe(GpuDevice& device, const MoeOp& op);

// As Device::load_experts(), and the MoE's part of Device::reserve().
std::unique_ptr<Experts> load_experts(GpuDevice& device, std::span<const HostExpert> experts,
                                      int top_k, Activation activation);
void reserve_moe(GpuDevice& device, int rows);

}  // namespace tessera::gpu
