// The unfinished files of a repair, and the step that puts one in the place of a damaged object.
#pragma once

#include "checkpoint/repair/manifest_backup.hpp"
#include "store/sealed_access.hpp"

namespace dscheckpoint::checkpoint {

class Drafts {
public:
  using Wanted = store::RepairAccess::Wanted;

  // `found` outlives this object, which updates it when the manifest has been restored.
  Drafts(aio::Context& context, Recovered& found);

  [[nodiscard]] store::Store& store() { return *store_; }
  [[nodiscard]] store::RepairAccess& access() { return access_; }

  // A draft is named as a shard of the checkpoint that it mends, with a number above any that a
  // save gives. So it is deleted with that checkpoint, and does not look like another save's file.
  [[nodiscard]] std::string new_name() const;

  // Gives the checked draft its permissions and then its name. Throws ErrorKind::incomplete if the
  // checkpoint has been replaced meanwhile.
  void promote(const std::string& draft, const std::string& name, const Wanted& wanted);
  // Writes manifest.json or its backup anew, from the copy that `found` was read from.
  void restore_manifest(const std::string& name);

  // Removes all drafts, also those of a repair that was killed. One that still runs then fails
  // harmlessly.
  void clear();

private:
  bool check_same_checkpoint(); // returns whether there is a manifest.json
  std::string fence(const std::string& draft);

  aio::Context& context_;
  Recovered& found_;
  std::unique_ptr<store::Store> store_;
  store::RepairAccess access_;
};

} // namespace dscheckpoint::checkpoint
