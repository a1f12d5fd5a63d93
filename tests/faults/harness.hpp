// What the sweeps share: folders as values, a place to work in, and the collection of findings.
#pragma once

#include "support/watched_os.hpp"

#include <condition_variable>
#include <set>
#include <thread>

namespace dscheckpoint::testing {

// A folder's contents: relative path -> bytes. A directory's path ends in '/'.
using Tree = std::map<std::string, std::string>;

Tree read_tree(aio::Os& os, const Path& root);
void write_tree(aio::Os& os, const Path& root, const Tree& tree); // into an empty `root`

// `name` with each random id replaced by '#', so that runs can be compared.
std::string without_ids(const std::string& name);
// A launch takes a run over before its first save, and so even if that save fails.
Tree without_writer_marks(Tree tree);
std::multiset<std::string> names_in(const Tree& tree); // without their ids
// The same, less the empty folder of a step. A power cut that loses a tombstone leaves one, and it
// stays, as nothing then shows that it is not the user's.
std::multiset<std::string> clearable_names_in(const Tree& tree);
std::string listing(const Tree& tree, const std::multiset<std::string>& except = {});

// Runs `work` for each index, on two threads. It must neither throw nor use Catch's macros.
void in_parallel(std::size_t count, const std::function<void(std::size_t)>& work);

// A folder on the real file system, in memory where the system has such a place.
class Workspace {
public:
  Workspace();
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;
  ~Workspace();

  [[nodiscard]] const Path& root() const { return root_; }
  [[nodiscard]] Tree tree() const;
  void reset(const Tree& tree) const;

private:
  Path root_;
};

// `inner` under a hook, with simulated direct I/O and no wait before a retry. With a
// `shuffle_seed`, queued transfers complete in an order drawn from it.
std::shared_ptr<WatchedOs> watch_os(std::shared_ptr<aio::Os> inner, WatchedOs::Hook hook,
                                    unsigned shuffle_seed = 0);

// The same for the real OS, less its syncs: they cost time, and only a power cut can tell.
std::shared_ptr<WatchedOs> watch_real_os(WatchedOs::Hook hook = {}, unsigned shuffle_seed = 0);

// False under Wine and on FAT. There a commit waits until readers have closed the manifest, and a
// removed file keeps its name until then.
bool replaces_open_files();

// Thins a sweep to every k-th of its points, where DSCHECKPOINT_SWEEP_STRIDE is k.
class Stride {
public:
  Stride();
  [[nodiscard]] bool is_full() const { return step_ == 1; }
  [[nodiscard]] bool take() { return offered_++ % step_ == 0; }

private:
  unsigned step_ = 1;
  unsigned offered_ = 0;
};

// Gathers what went wrong in many runs. A run that hangs ends the program, and is named.
class Findings {
public:
  Findings();
  Findings(const Findings&) = delete;
  Findings& operator=(const Findings&) = delete;
  ~Findings();

  void begin(std::string run);
  void add(const std::string& problem);
  void expect(bool holds, const std::string& problem);

  [[nodiscard]] unsigned run_count() const { return run_count_; }
  [[nodiscard]] std::string report() const; // empty if nothing was found

private:
  void watch();

  std::map<std::string, std::vector<std::string>> problems_; // by their words up to a colon
  std::mutex mutex_;
  std::condition_variable ended_;
  std::string run_;
  unsigned run_count_ = 0;
  bool over_ = false;
  std::thread watchdog_;
};

} // namespace dscheckpoint::testing
