// The Run of a framework that names its own folders and has its adapter make each save, as
// transformers.Trainer does. Only rank 0 has one. Warnings go to the options' `on_warning`.
#pragma once

#include "checkpoint/run/run.hpp"

namespace dscheckpoint::checkpoint {

class FrameworkRun {
public:
  // `prefix` is that of one of the `namings`, and `root` is a folder.
  FrameworkRun(const aio::Path& root, std::string_view prefix, const ManagerOptions& options);

  // Finds the wanted step, and returns its folder; none if there never was such a step. `check`
  // reads a folder, and throws unless the framework could resume from it. A step of the mirror is
  // fetched first.
  using Check = std::function<void(const aio::Path&)>;
  std::optional<aio::Path> resume(StepChoice wanted, const Check& check);
  // Whether the folder with this number holds a step that the launch does not descend from.
  bool is_superseded(std::uint64_t step);
  // Gives that folder to the launch's own ancestor, which was set aside or is in the mirror.
  // Returns false if there is no such step.
  bool fetch(std::uint64_t step);
  void start(bool is_fresh); // as Run::start()
  void claim();              // as Run::claim()
  // Call it before the framework resumes from a folder that resume() did not choose. If the folder
  // is a step that was set aside, it gets a resume mark.
  void mark_if_aside(const aio::Path& folder);

  RunRecord prepare(std::uint64_t step); // frees its name, and returns what its manifest is to hold
  // Once the step that was prepared has its name. `best` stays, as Rules::pinned.
  void note_committed(std::optional<std::uint64_t> best);
  void delete_surplus();

  [[nodiscard]] Run& run() const { return *run_; }

private:
  void with_context(const std::function<void(aio::Context&)>& work) const;
  void bring(aio::Context& context, const Step& step) const;

  std::shared_ptr<Run> run_;
  RunFolder folder_; // for resume() and fetch(); the Run's own is used by other threads
  std::shared_ptr<Run::Save> prepared_;
};

} // namespace dscheckpoint::checkpoint
