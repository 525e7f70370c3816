// Gathers a step's rows of the host tables, and copies them to the device that runs their layers.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "kernels/device/device.h"
#include "kernels/device/port.h"
#include "kernels/device/thread_pool.h"
#include "models/layers/host_table.h"
#include "runtime/pending_tokens.h"
#include "runtime/step_rows.h"

namespace tessera {

class HostRows {
 public:
  struct Target {
    const HostTable* table = nullptr;
    void* rows = nullptr;  // On the device.
  };

  // `threads` is as -t.
  HostRows(Device& device, const std::vector<Target>& targets, const PendingTokens& pending,
           BatchLimits most, int threads);

  // A row depends on the tokens before it, which a prefix hit never passes to a step.
  void start(int slot, std::span<const Token> known);

  // Call before a step's layers. `step` must last until deliver().
  void request(const StepRows& step);
  // Call before the first layer that has a table, so that the gather overlaps the layers before it.
  // If a token was still on the device, this waits for all that the stream held at request().
  void deliver();
  int first_layer() const;

 private:
  struct Feed {
    Target target;
    Buffer staging;  // Host memory.
  };

  // A row of the step.
  struct Place {
    int slot = 0;
    int row = 0;
    int position = 0;
  };

  void gather_spans(bool pending);
  void gather(std::span<const Place> places);
  void find_rows(const HostTable& table, std::span<const Place> places);

  std::unique_ptr<Port> port_;
  std::vector<Feed> feeds_;
  Buffer host_memory_;
  PendingTokens on_device_, on_host_;
  std::unique_ptr<Event> downloaded_, fetched_;
  std::vector<std::vector<Token>> tokens_;  // [slot, position]
  const StepRows* step_ = nullptr;
  std::vector<Place> places_;
  std::vector<int64_t> rows_;
  cpu::ThreadPool pool_;
};

}  // namespace tessera
