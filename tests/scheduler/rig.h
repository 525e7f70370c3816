// A scheduler on a fake runner, moved by hand.
#pragma once

#include <doctest/doctest.h>

#include <list>
#include <random>
#include <thread>

#include "scheduler/scheduler.h"
#include "tests/scheduler/fake_copier.h"
#include "tests/scheduler/fake_encoder.h"
#include "tests/scheduler/replies.h"

namespace tessera::testing {

using Sizes = std::vector<std::vector<int>>;

inline constexpr RunnerLimits kLimits{.vocab = 100000,
                                      .context = 16384,
                                      .pages = 512,
                                      .slots = 4,
                                      .step_tokens = 2048,
                                      .busy_step_tokens = 512,
                                      .depth = 2};

struct Client {
  Request request;
  std::shared_ptr<Channel> channel;
  std::vector<Reply> replies;

  const Outcome& outcome(int choice = 0) const { return replies[choice].outcome.value(); }
  bool answered() const { return !replies[0].tokens.empty(); }
};

struct RigTiers {
  int host_pages = 0;
  std::string folder;
  int disk_pages = 1000;
  Digest model{};
  int allocations = std::numeric_limits<int>::max();  // That succeed.

  TierOptions options(FakeCopier& copier) const {
    copier.allocations_left = allocations;
    return {&copier, copier.bytes_for(host_pages), folder, copier.bytes_for(disk_pages), model};
  }
};

struct Rig {
  FakeRunner runner;
  FakeCopier copier{runner};
  FakeEncoder encoder;
  Scheduler scheduler;
  std::list<Client> clients;
  std::vector<MatcherPtr> matchers;  // Whose masks have yet to be computed.
  std::function<bool()> is_patient = [] { return true; };
  // Asked for each of `matchers` after each iteration.
  std::function<bool(Iteration)> mask_arrives = [](Iteration) { return true; };
  std::function<bool()> image_arrives = [] { return true; };  // Likewise.

  explicit Rig(RunnerLimits limits = kLimits, int page_tokens = kPageTokens,
               const RigTiers& tiers = {})
      : runner(limits, page_tokens), scheduler(runner, page_tokens, tiers.options(copier)) {}

  Client& submit(const Request& request) {
    const auto sequences =
        make_sequences(request, runner.limits(), std::make_shared<std::atomic<bool>>());
    for (const SequencePtr& seq : sequences) scheduler.add(seq);
    return clients.emplace_back(
        Client{request, sequences[0]->channel, std::vector<Reply>(sequences.size())});
  }
  Client& submit(std::vector<Token> prompt, int max_tokens) {
    return submit({.prompts = {std::move(prompt)}, .max_tokens = max_tokens});
  }

  void cancel(const Client& client, int choice = 0) {
    client.channel->cancel(choice);
    scheduler.drop_cancelled();
    receive();
  }

  void receive() {
    scheduler.deliver();
    for (Client& client : clients) {
      if (client.channel->done()) continue;
      // A deadline in the past, as a wait of no time still sleeps for the timer's slack.
      for (const Update& update : client.channel->wait(std::chrono::milliseconds(-10))) {
        client.replies.at(update.choice).add(update);
      }
    }
  }

  void await_disk() {
    copier.finish();
    std::this_thread::sleep_for(std::chrono::microseconds(200));
  }

  void advance(int iterations = 1) {
    for (int i = 0; i < iterations; ++i) {
      const Iteration iteration = scheduler.advance(is_patient());
      if (iteration == Iteration::kAwaitsDisk) await_disk();
      if (image_arrives()) encoder.work();
      std::ranges::move(scheduler.take_matchers(), std::back_inserter(matchers));
      for (const MatcherPtr& matcher : matchers) {
        if (mask_arrives(iteration)) matcher->work();
      }
      std::erase_if(matchers, [](const MatcherPtr& matcher) { return matcher->ready(); });
    }
    receive();
  }

  void advance_until(const std::function<bool()>& done) {
    for (int iterations = 0; !done(); ++iterations) {
      if (iterations == 100000) throw std::logic_error("no progress");
      advance();
    }
  }

  // Runs to the end, and checks every reply and that every page is back.
  void finish() {
    settle();
    for (const Client& client : clients) {
      for (int choice = 0; choice < std::ssize(client.replies); ++choice) check(client, choice);
    }
    clients.clear();
    CHECK(scheduler.stats().pages_used == 0);
  }

  void check(const Client& client, int choice) const {
    const Reply& reply = client.replies[choice];
    Reply expected = expected_reply(client.request, choice, runner.limits());
    const Outcome& outcome = client.outcome(choice);
    if (client.channel->cancelled(choice) && outcome.finish == Finish::kCancelled) {
      expected.tokens.resize(std::min(expected.tokens.size(), reply.tokens.size()));
      if (reply.tokens.empty()) expected.scores.clear();
    } else {
      CHECK(outcome.finish == expected.outcome->finish);
      CHECK(reply.pooled == expected.pooled);
    }
    CHECK(reply.tokens == expected.tokens);
    CHECK(reply.scores == expected.scores);
    CHECK(outcome.generated_tokens == std::ssize(reply.tokens));
    CHECK((client.request.cache_prompt || outcome.cached_tokens == 0));
  }

  void settle() {
    advance_until([&] { return scheduler.idle(); });
  }
};

class Dice {
 public:
  explicit Dice(int seed) : bits_(seed) {}
  int between(int low, int high) { return low + static_cast<int>(bits_() % (high - low + 1)); }
  bool one_in(int n) { return between(1, n) == 1; }

 private:
  std::mt19937 bits_;
};

}  // namespace tessera::testing
