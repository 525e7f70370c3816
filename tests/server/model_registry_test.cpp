#include "server/model_registry.h"

#include <doctest/doctest.h>

#include <atomic>
#include <future>
#include <map>
#include <random>

#include "server/api_error.h"
#include "tests/scheduler/fake_runner.h"
#include "tests/text/tagged_vocabulary.h"

namespace tessera {
namespace {

using namespace std::chrono_literals;
using enum ModelState;

bool never() { return false; }

// Models that share `free` units of memory.
struct Rig {
  struct Loader : ModelLoader {
    Loader(Rig& own, int units) : rig(own), size(units) {}

    void prepare() override {
      if (broken) throw std::runtime_error("broken");
    }
    bool fits() override { return size <= rig.free; }
    ModelPtr load() override {
      if (std::exchange(fails_once, false)) throw std::runtime_error("out of memory");
      rig.free -= size;
      rig.overdrawn = rig.overdrawn || rig.free < 0;
      awake = true;
      return {ModelPtr(), &rig.model};
    }
    bool sleep() override {
      if (sleeps) unload();
      return sleeps;
    }
    void unload() override { rig.free += awake.exchange(false) ? size : 0; }

    Rig& rig;
    int size;
    bool broken = false, fails_once = false, sleeps = true;
    std::atomic<bool> awake = false;
  };

  Rig(const std::map<std::string, int>& sizes, int max_loaded, int units = 100) : free(units) {
    std::vector<ListedModel> listed;
    listed.reserve(sizes.size());
    for (const auto& [name, size] : sizes)
      listed.push_back({name, {}, loaders[name] = std::make_shared<Loader>(*this, size)});
    models.emplace(RegistryOptions{[listed] { return listed; }, true, max_loaded});
  }

  ModelPtr use(const std::string& name) { return models->acquire(name, never); }
  ModelState state(const std::string& name) const { return models->status(name).state; }
  std::future<ModelPtr> ask(const std::string& name) {
    return std::async(std::launch::async, [this, name] { return use(name); });
  }
  void await_yielding(const std::string& name) {
    while (models->try_acquire(name)) std::this_thread::sleep_for(1ms);
  }

  testing::FakeRunner runner{{.vocab = 8, .context = 8, .pages = 1, .slots = 1, .depth = 1},
                             kPageTokens};
  Engine engine{runner};
  ServedModel model{"fake", engine, Tokenizer(tagged_vocabulary())};
  std::atomic<int> free;
  std::atomic<bool> overdrawn = false;
  std::map<std::string, std::shared_ptr<Loader>> loaders;
  std::optional<ModelRegistry> models;
};

TEST_CASE("registry: small models share the memory, and the least recent gives way") {
  Rig rig({{"a", 40}, {"b", 40}, {"c", 40}, {"large", 100}}, 0);
  for (const char* name : {"a", "b", "a", "c"}) rig.use(name);
  CHECK(std::vector{rig.state("a"), rig.state("b"), rig.state("c")} ==
        std::vector{kLoaded, kSleeping, kLoaded});
  rig.loaders["a"]->sleeps = false;
  rig.use("large");
  CHECK(std::vector{rig.state("a"), rig.state("c")} == std::vector{kUnloaded, kSleeping});
  CHECK(!rig.overdrawn);
}

TEST_CASE("registry: a busy model finishes its requests, and later ones wait their turn") {
  Rig rig({{"a", 1}, {"b", 1}}, 1);
  ModelPtr running = rig.use("a");
  std::future<ModelPtr> other = rig.ask("b");
  rig.await_yielding("a");
  std::future<ModelPtr> later = rig.ask("a");
  CHECK(other.wait_for(20ms) == std::future_status::timeout);
  CHECK(rig.loaders["a"]->awake);
  running.reset();
  running = other.get();
  CHECK(later.wait_for(20ms) == std::future_status::timeout);
  running.reset();
  CHECK(later.get() != nullptr);
}

TEST_CASE("registry: nothing gives way to a client that has left") {
  Rig rig({{"a", 1}, {"b", 1}}, 1);
  const ModelPtr running = rig.use("a");
  CHECK_THROWS_AS(rig.models->acquire("b", [] { return true; }), ApiError);
  CHECK(rig.use("a") != nullptr);
  CHECK(rig.state("b") == kUnloaded);
}

TEST_CASE("registry: a broken model displaces none, and one that cannot wake is loaded anew") {
  Rig rig({{"a", 1}, {"b", 1}, {"broken", 1}}, 1);
  rig.loaders["broken"]->broken = true;
  rig.use("a");
  CHECK_THROWS_AS(rig.use("broken"), ApiError);
  CHECK(rig.models->status("broken").failed);
  CHECK(rig.state("a") == kLoaded);
  rig.use("b");
  rig.loaders["a"]->fails_once = true;
  CHECK(rig.use("a") != nullptr);
}

TEST_CASE("registry: under any traffic, a model is awake while it is used") {
  Rig rig({{"0", 30}, {"1", 30}, {"2", 60}, {"3", 90}}, 2);
  std::atomic<int> faults = 0;
  std::vector<std::jthread> clients;
  clients.reserve(8);
  for (int seed = 0; seed < 8; ++seed)
    clients.emplace_back([&, random = std::mt19937(seed)]() mutable {
      for (int i = 0; i < 200; ++i) {
        const std::string name = std::to_string(random() % 4);
        const ModelPtr model = rig.use(name);
        if (random() % 8 == 0) rig.models->unload(name);
        std::this_thread::yield();
        faults += rig.loaders.at(name)->awake ? 0 : 1;
      }
    });
  clients.clear();
  CHECK(faults == 0);
  CHECK(!rig.overdrawn);
}

}  // namespace
}  // namespace tessera
