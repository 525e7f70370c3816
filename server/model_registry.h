// The models of a server. It loads them on demand, keeps each while a request uses it, and has idle
// ones give way.
#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "server/served_model.h"

namespace tessera {

using ModelPtr = std::shared_ptr<const ServedModel>;

// Moves one model in and out of memory. Its methods are called one at a time, and may be slow.
class ModelLoader {
 public:
  virtual ~ModelLoader() = default;

  // Downloads and checks an unloaded model, before any other gives way to it.
  virtual void prepare() {}
  virtual bool fits() { return true; }    // Whether load() has the memory that it wants.
  virtual ModelPtr load() = 0;            // Or wakes it.
  virtual bool sleep() { return false; }  // False if it cannot. Its engine must be left idle.
  virtual void unload() {}
};

struct ListedModel {
  std::string name;
  ModelLabels labels;
  std::shared_ptr<ModelLoader> loader;
  std::string settings;  // If they change, so does the model.
  std::optional<Clock::duration> sleeps_after;
  bool load_on_startup = false;
};

struct RegistryOptions {
  std::function<std::vector<ListedModel>()> list;
  bool by_name = false;  // Otherwise there is one model, which answers to any name.
  int max_loaded = 0;    // 0: as many as fit.
  bool autoload = true;
  std::string fingerprint;  // Of the program.
};

enum class ModelState : uint8_t { kUnloaded, kLoading, kLoaded, kSleeping };

struct ModelStatus {
  std::string name;
  ModelLabels labels;
  ModelState state = ModelState::kUnloaded;
  bool failed = false;  // Its last load did.
  ModelPtr model;       // If it is loaded or asleep. It may be described, but given no request.
};

// Thread-safe. Loads are carried out in the order in which they were asked for, so none starves. A
// method that takes a name throws ApiError for one that is unknown.
class ModelRegistry {
 public:
  explicit ModelRegistry(RegistryOptions options);
  ~ModelRegistry();  // No result of acquire() may be left.

  const RegistryOptions& options() const { return options_; }
  std::vector<ModelStatus> statuses() const;
  ModelStatus status(const std::string& name) const;

  // The model stays loaded while the result lives. Null if that would take a wait.
  ModelPtr try_acquire(const std::string& name);
  // Waits for it, unless the client leaves. Throws ApiError if it cannot be had.
  ModelPtr acquire(const std::string& name, const std::function<bool()>& client_left,
                   std::optional<bool> autoload = {});
  void load_now(const std::string& name);  // Throws what its loader does.

  // These two return at once. A model's running requests end before it is unloaded.
  void load(const std::string& name);
  void unload(const std::string& name);
  // Lists the models again. Those that are gone, or have changed, are unloaded.
  void refresh();

  void stop();  // Ends the requests that wait or run, and refuses all later ones.

 private:
  struct Entry;
  struct Load;
  using Lock = std::unique_lock<std::mutex>;

  Entry& find(const std::string& name) const;
  ModelStatus status_of(const Entry& entry) const;
  bool takes_requests(const Entry& entry) const;
  ModelPtr lease(Entry& entry);
  std::shared_ptr<Load> request_load(Entry& entry);
  void prepare(Entry& entry);
  void finish_load(Entry& entry, const std::exception_ptr& error);

  // On the registry's thread. Those with a lock release it while a loader works.
  void run();
  bool unload_dismissed(Lock& lock);
  bool serve_queue(Lock& lock);
  bool sleep_idle(Lock& lock);
  Entry* least_recent(ModelState state, const Entry& except) const;
  void bring_in(Lock& lock, Entry& entry);
  void put_out(Lock& lock, Entry& entry, bool may_sleep);

  const RegistryOptions options_;
  mutable std::mutex mutex_;
  std::condition_variable work_, load_ended_;
  std::vector<std::unique_ptr<Entry>> entries_;
  std::deque<Entry*> queue_;   // Those that are prepared, and wait to be loaded.
  Entry* yielding_ = nullptr;  // It is busy, and takes no more requests, as the queue waits for it.
  uint64_t changes_ = 0;       // That could give the thread work.
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace tessera
