// The writer mark is the empty file by which a launch takes over a run folder or a mirror. Each
// launch creates a mark whose name sorts after all that it found, and the launch with the last name
// is the only one that may write. So a crashed job never blocks its restart, and of two live jobs
// only one goes on.
#pragma once

#include "checkpoint/run/run_folder.hpp"

namespace dscheckpoint::checkpoint {

class WriterMark {
public:
  // Takes the folder over for `launch`. If that launch has done so already, it only calls check().
  void hold(aio::Context& context, const RunFolder& folder, const RunFolder::Names& names,
            const std::string& launch);
  // Throws ErrorKind::exists if another launch has taken the folder over since hold().
  void check(const RunFolder& folder, const RunFolder::Names& names) const;
  // Removes the resume marks that hold() found. Call it once the launch has committed a step here.
  void remove_resume_marks(aio::Context& context, const RunFolder& folder);

  [[nodiscard]] bool is_held_by(const std::string& launch) const { return launch_ == launch; }
  [[nodiscard]] const std::string& name() const { return name_; }

private:
  std::string launch_;
  std::string name_;
  std::vector<std::string> resumed_;
};

} // namespace dscheckpoint::checkpoint
