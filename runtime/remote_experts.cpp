#include "runtime/remote_experts.h"

#include "runtime/memory/sizing.h"

namespace tessera {
namespace {

size_t row_bytes(const ExpertShape& shape, int rows) {
  return sizeof(float) * rows * shape.hidden_size;
}

size_t message_bytes(const ExpertShape& shape, int rows) {
  return row_bytes(shape, rows) + (sizeof(int32_t) + sizeof(float)) * rows * shape.top_k;
}

// The input and its routes, together so that they cross in one copy. The answer replaces the input.
struct Message {
  Message(const Buffer& memory, const ExpertShape& shape, int rows)
      : values{static_cast<float*>(memory.get()), rows, shape.hidden_size},
        question{memory.get(), message_bytes(shape, rows)},
        answer{memory.get(), row_bytes(shape, rows)} {
    float* weights = values.data + ptrdiff_t{rows} * shape.hidden_size;
    routes = {reinterpret_cast<int32_t*>(weights + ptrdiff_t{rows} * shape.top_k), weights, rows,
              shape.top_k};
  }

  Tensor values;
  Routes routes;
  Piece question, answer;
};

}  // namespace

RemoteExperts::RemoteExperts(Device& first, Device& second, DeviceThreads& threads,
                             const ExpertShape& most, int rows, bool staged)
    : first_(first),
      second_(second),
      threads_(threads),
      outgoing_(first.allocate(message_bytes(most, rows))),
      incoming_(second.allocate(message_bytes(most, rows))),
      activations_(second.allocate(second.activation_bytes(rows, most.hidden_size))),
      there_(first, second,
             {.bytes = message_bytes(most, rows), .staged = staged, .inbox = incoming_}),
      back_(second, first, {.bytes = row_bytes(most, rows), .staged = staged, .inbox = outgoing_}) {
}

size_t RemoteExperts::bytes(const ExpertShape& most, int rows) {
  return 2 * message_bytes(most, rows);
}

void RemoteExperts::close() {
  there_.close();
  back_.close();
}

void RemoteExperts::run(const MoeOp& op, const Experts& remote, Phase phase) {
  const auto& [for_router, router, x, experts, out, write] = op;
  const Message message(outgoing_, experts.shape(), out.rows);
  first_.run(MoeRouteOp{for_router, router, message.routes});
  if (x.x.data != nullptr) first_.run(RmsNormOp{x});
  first_.run(FromActivationsOp{x.workspace, message.values});
  first_.graph_break([this, op, &remote, phase] { run_on_both(op, remote, phase); });
  first_.run(AddNormedOp{{message.values, out}, out});
}

void RemoteExperts::run_on_both(const MoeOp& op, const Experts& remote, Phase phase) {
  const auto& [for_router, router, x, experts, out, write] = op;
  const Message message(outgoing_, experts.shape(), out.rows);
  there_.send({&message.question, 1});

  // Once a GPU's work is enqueued, this thread can drive the other device, which saves waking its
  // thread.
  const auto there = [this, &remote, rows = out.rows, phase] { run_remote(remote, rows, phase); };
  const bool busy_here = !is_gpu(first_.info());
  if (busy_here) threads_.post(1, there);
  if (experts.bytes() > 0)
    first_.run(MoeExpertsOp{{.workspace = x.workspace}, experts, message.routes, out, write});
  else if (write == Write::kStore)
    first_.zero(out.data, message.answer.bytes);
  if (!busy_here) there();

  back_.receive({&message.answer, 1});
}

void RemoteExperts::run_remote(const Experts& experts, int rows, Phase phase) {
  const Message message(incoming_, experts.shape(), rows);
  const Normed x{.x = message.values, .workspace = {activations_.get(), rows, message.values.cols}};
  there_.receive({&message.question, 1});
  second_.set_phase(phase);
  second_.run(MoeExpertsOp{x, experts, message.routes, message.values, Write::kStore});
  back_.send({&message.answer, 1});
}

}  // namespace tessera
