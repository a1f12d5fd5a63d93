// What a Manager does around each save: its place in the run before, and retention after.
#pragma once

#include "checkpoint/distributed/save.hpp"
#include "checkpoint/run/mirror.hpp"
#include "checkpoint/run/resume.hpp"
#include "checkpoint/run/uploader.hpp"

#include <list>
#include <mutex>

namespace dscheckpoint::checkpoint {

// Saves may overlap, as when a signal handler saves in the middle of a blocking save.
class Run : public std::enable_shared_from_this<Run> {
public:
  Run(const aio::Path& root, ManagerOptions options);

  [[nodiscard]] const RunFolder& folder() const { return folder_; }
  [[nodiscard]] const ManagerOptions& options() const { return options_; }

  // Call it on the caller's thread, which hears of any higher steps that the save puts at risk.
  Duties begin_save(std::uint64_t step, std::optional<double> metric);
  void note_damaged(const Step& step); // by a read, where a listing cannot see it
  void note_resumed(const Step& step, std::uint64_t highest_sequence);

  // Null without a mirror, and on every rank but 0.
  [[nodiscard]] Uploader* uploader() const { return uploader_.get(); }
  void tell_of_mirror() const; // on the caller's thread
  void wait_for_mirror();

private:
  struct Save {
    std::uint64_t call;
    std::uint64_t step;
    std::optional<double> metric;
    bool overlapped = false; // by another save of the same step
  };

  void warn_of_higher_steps(const Save& save);
  [[nodiscard]] std::string higher_steps_warning(const Save& save,
                                                 const std::vector<std::uint64_t>& higher) const;
  RunRecord prepare(aio::Context& context, const std::shared_ptr<Save>& save, SaveOptions& settings,
                    const store::Spared& spared);
  void rotate(aio::Context& context, const Save& save);
  void delete_surplus(aio::Context& context, const Save& save);
  void send_to_mirror(std::uint64_t step);
  [[nodiscard]] bool is_sound(const Step& step) const;

  const RunFolder folder_; // only for its paths
  const ManagerOptions options_;
  std::shared_ptr<Mirror> mirror_;
  std::shared_ptr<Uploader> uploader_;

  std::mutex mutex_; // for all below; no callback runs while it is held
  StepCache cache_;
  std::uint64_t call_count_ = 0;
  std::uint64_t last_sequence_ = 0;
  std::optional<std::uint64_t> last_step_; // that a call named
  std::optional<Save> last_save_;          // that was committed
  std::string mirrored_id_; // the run's, which a new or emptied folder has to take over
  std::list<std::weak_ptr<Save>> unfinished_;
  std::set<std::uint64_t> found_damaged_;
  std::set<std::uint64_t> saved_here_;
  std::map<std::uint64_t, std::uint64_t> warned_of_; // higher steps, and the call that warned
};

} // namespace dscheckpoint::checkpoint
