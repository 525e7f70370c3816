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
#include "runtime/step_rows.h"

namespace tessera {

// Token ids are stored by KV cache page. So a sequence's block table gives the tokens before a
// span, even after a prefix hit or a pre-emption.
class HostRows {
 public:
  struct Target {
    const HostTable* table = nullptr;
    void* rows = nullptr;  // On the device.
  };

  // `chosen` is on the device, with a token for each of most.spans slots. `threads` is as -t.
  HostRows(Device& device, const std::vector<Target>& targets, const Token* chosen,
           BatchLimits most, int pages, int threads);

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
    const BatchSpan* span = nullptr;
    int row = 0;
    int position = 0;
  };

  Token& token_at(const BatchSpan& span, int position);
  void gather(std::span<const Place> places);
  void find_rows(const HostTable& table, std::span<const Place> places);

  std::unique_ptr<Port> port_;
  std::vector<Feed> feeds_;
  const Token* chosen_;
  size_t chosen_bytes_;
  Buffer chosen_on_host_;
  std::unique_ptr<Event> downloaded_, fetched_;
  std::vector<Token> tokens_;  // [page, kPageTokens]
  const StepRows* step_ = nullptr;
  std::vector<Place> known_, pending_;
  std::vector<int64_t> rows_;
  cpu::ThreadPool pool_;
};

}  // namespace tessera
