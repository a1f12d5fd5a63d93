#include "checkpoint/run/writer_mark.hpp"

#include "base/text.hpp"

#include <utility>

namespace dscheckpoint::checkpoint {

void WriterMark::hold(aio::Context& context, const RunFolder& folder, const RunFolder::Names& names,
                      const std::string& launch) {
  if (is_held_by(launch) && !names.writers.empty()) return check(folder, names);
  const std::unique_ptr<store::Store> root = store::open(context, folder.root());
  // A killed launch may have set a step aside without a sync, and this one may reuse the name.
  if (!names.asides.empty()) root->persist();
  std::string name = folder.next_name("writer", names.writers);
  root->create(name, {})->finish();
  name_ = std::move(name);
  launch_ = launch;
  resumed_ = names.resumed;
  for (const std::string& earlier : names.writers) root->remove(earlier);
}

void WriterMark::check(const RunFolder& folder, const RunFolder::Names& names) const {
  if (names.writers.empty() || names.writers.back() == name_) return;
  throw Error(Fault{.kind = ErrorKind::exists,
                    .cause = "another launch has taken this run over",
                    .operation = "save",
                    .path = to_utf8(folder.root()),
                    .advice = "Only one job may save to a run. Stop this one, or give each job a "
                              "folder and a mirror of its own"});
}

void WriterMark::remove_resume_marks(aio::Context& context, const RunFolder& folder) {
  for (const std::string& step_name : std::exchange(resumed_, {})) {
    store::open(context, folder.root())->remove(RunFolder::resume_mark_of(step_name));
  }
}

} // namespace dscheckpoint::checkpoint
