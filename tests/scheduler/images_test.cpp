// Prompts with images: the cache's keys, waiting for the encoder, and where chunks may end.
#include "tests/scheduler/rig.h"
#include "tests/scratch_folder.h"

namespace tessera::testing {
namespace {

constexpr int kLength = 1300;

// The tokens are the same whatever the image.
Request showing(Rig& rig, int id, int position = 200, int tokens = 500) {
  return {.prompts = {counting(0, kLength)},
          .images = {rig.encoder.image(id, position, tokens)},
          .max_tokens = 2};
}

int cached_of(Rig& rig, const Request& request) {
  const Client& client = rig.submit(request);
  rig.settle();
  return client.outcome().cached_tokens;
}

TEST_CASE("a prefix ends at the first page with another image, in every tier") {
  const ScratchFolder folder;
  std::optional<Rig> rig;
  std::function<void()> between = [] {};
  SUBCASE("on the devices") { rig.emplace(); }
  SUBCASE("in host memory") {
    rig.emplace(kLimits, kPageTokens, RigTiers{.host_pages = 200});
    between = [&] { rig->scheduler.swap_out(); };
  }
  SUBCASE("on the disk") {
    between = [&] { rig.emplace(kLimits, kPageTokens, RigTiers{200, folder.path()}); };
    between();
  }
  const auto visit = [&](int id, int position, int tokens) {
    const int before = rig->encoder.encoded;
    Request request = showing(*rig, id, position, tokens);
    if (tokens == 0) request.images.clear();
    const int cached = cached_of(*rig, request);
    const int encoded = rig->encoder.encoded - before;
    rig->finish();
    between();
    return std::pair(cached, encoded);
  };
  // The image has only the last token of the fourth page.
  CHECK(visit(1, 255, 500) == std::pair(0, 1));
  CHECK(visit(1, 255, 500) == std::pair(1280, 0));
  CHECK(visit(2, 255, 500) == std::pair(192, 1));
  CHECK(visit(1, 254, 500) == std::pair(192, 1));
  CHECK(visit(1, 255, 0) == std::pair(192, 0));
  CHECK(visit(2, 255, 500) == std::pair(1280, 0));
}

TEST_CASE("a later turn encodes only its new image") {
  Rig rig;
  Request request = showing(rig, 1);
  cached_of(rig, request);
  request.prompts = {counting(0, 2 * kLength)};
  request.images.push_back(rig.encoder.image(2, kLength + 10, 500));
  CHECK(cached_of(rig, request) == 1280);
  CHECK(rig.encoder.encoded == 2);
  rig.finish();
}

TEST_CASE("while an image is encoded, other requests go on, and so does a long text before it") {
  Rig rig;
  rig.image_arrives = [] { return false; };
  const Client& waiting = rig.submit(showing(rig, 1, 700));
  const Client& other = rig.submit(counting(5000, 3000), 20);
  rig.advance_until([&] { return other.replies[0].outcome.has_value(); });
  rig.advance(5);
  CHECK(rig.scheduler.advance() == Iteration::kAwaitsImage);
  CHECK(rig.scheduler.stats().slots.at(0).position == 672);
  CHECK(!waiting.answered());
  rig.image_arrives = [] { return true; };
  rig.finish();
}

TEST_CASE("a short text waits for the image after it, to share its pass") {
  Rig rig;
  cached_of(rig, showing(rig, 1, 40));
  CHECK(rig.runner.history.front() == std::vector{kLength});
}

TEST_CASE("an image that fails ends its own request alone") {
  Rig rig;
  rig.encoder.broken = 1;
  Request twice = showing(rig, 1);
  twice.choices = 2;
  const Client& failed = rig.submit(twice);
  rig.submit(showing(rig, 2));
  rig.settle();
  for (const int choice : {0, 1})
    CHECK(failed.outcome(choice).error == "an image could not be encoded: broken");
  rig.clients.pop_front();
  rig.finish();
}

TEST_CASE("a cancelled request's image is not encoded") {
  Rig rig;
  rig.image_arrives = [] { return false; };
  const Client& client = rig.submit(showing(rig, 1));
  rig.advance(3);
  rig.cancel(client);
  rig.encoder.work();
  CHECK(rig.encoder.encoded == 0);
  rig.finish();
}

TEST_CASE("a prompt holds only the next few of its images, and no chunk cuts a bidirectional one") {
  constexpr int kImages = 60, kTokens = 254;  // No multiple of 32 lies between two of them.
  RunnerLimits limits = kLimits;
  limits.step_tokens = 512;
  limits.busy_step_tokens = 128;
  limits.bidirectional_image_tokens = kTokens;
  Rig rig(limits);
  Request request{.prompts = {counting(0, 256 * kImages + 20)}, .max_tokens = 2};
  for (int i = 0; i < kImages; ++i)
    request.images.push_back(rig.encoder.image(i, 256 * i + 7, kTokens));
  int most_held = 0;
  rig.runner.on_launch = [&] { most_held = std::max(most_held, rig.encoder.held()); };
  rig.submit(request);
  rig.submit(counting(20000, 10), 40);
  rig.finish();
  CHECK(rig.encoder.encoded == kImages);
  CHECK(most_held <= 5);
}

TEST_CASE("images that do not fit their prompt are refused") {
  RunnerLimits limits = kLimits;
  limits.bidirectional_image_tokens = 500;
  Rig rig(limits);
  Request request = showing(rig, 1);
  SUBCASE("past its end") { request.images[0].position = kLength - 499; }
  SUBCASE("overlapping") { request.images.push_back(rig.encoder.image(2, 699, 10)); }
  SUBCASE("with too few embeddings") { request.images[0].first_row = 1; }
  SUBCASE("with a ragged grid") { request.images[0].columns = 7; }
  SUBCASE("larger than a step may be") { request = showing(rig, 1, 200, 501); }
  SUBCASE("with two prompts") { request.prompts.push_back(request.prompts[0]); }
  CHECK_THROWS_AS(rig.submit(request), std::invalid_argument);
}

}  // namespace
}  // namespace tessera::testing
