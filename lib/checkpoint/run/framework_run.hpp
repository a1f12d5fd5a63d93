// The Run of a framework such as transformers.Trainer, which names its own folders and whose
// adapter writes each checkpoint. For each save, the adapter calls prepare(), writes the step, and
// calls note_committed() and delete_surplus(). Other ranks only help with uploads. Warnings go to
// the options' `on_warning`.
#pragma once

#include "checkpoint/run/run.hpp"

namespace dscheckpoint::checkpoint {

class FrameworkRun {
public:
  // `prefix` selects one of the `namings`. `root` must be a folder on a disk.
  FrameworkRun(const aio::Path& root, std::string_view prefix, const ManagerOptions& options);

  // Finds the wanted step and returns its folder, or none if there never was such a step. A step in
  // the mirror is fetched first. `check` reads a folder, and throws unless the framework could
  // resume from it.
  using Check = std::function<void(const aio::Path&)>;
  std::optional<aio::Path> resume(StepChoice wanted, const Check& check);
  // Whether the folder with this number holds a step that the launch does not descend from.
  bool is_superseded(std::uint64_t step);
  // Puts the launch's own ancestor with this number back under its name, from where it was set
  // aside or from the mirror. Returns false if neither place has it.
  bool fetch(std::uint64_t step);
  void start(bool is_fresh); // as Run::start()
  void claim();              // as Run::claim()
  // Call it before the framework resumes from a folder that resume() did not choose. If the folder
  // is a step that was set aside, it gets a resume mark.
  void mark_if_aside(const aio::Path& folder);

  // Frees the step's name, and returns the record to save with the step.
  RunRecord prepare(std::uint64_t step);
  // Call it once the prepared step is committed under its name. `best` becomes Rules::pinned.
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
