// What _adapters/publish.py needs to share a folder with other processes: a hidden folder of its
// own for each draft, and a lock under which one process at a time gives a draft its name.
#include "python/native/binding.hpp"

#include "aio/paths.hpp"
#include "store/file/workspace.hpp"

namespace dscheckpoint::python {
namespace {

nb::list warnings_of(aio::Context& context) {
  nb::list warnings;
  for (const std::string& warning : context.statistics().warnings) {
    warnings.append(to_python(warning));
  }
  return warnings;
}

// A workspace that is no more readable than `replaced`, in a `home` that is created if missing.
// Only close() removes it: a forked child that drops its copy must leave the parent's draft alone.
class DraftFolder {
public:
  DraftFolder(const aio::Path& home, const std::optional<aio::Path>& replaced)
      : state_(without_gil([&] { return std::make_unique<State>(home, replaced); }).release()) {}

  [[nodiscard]] aio::Path path() const { return open().workspace->path(); }

  // Returns the warnings.
  nb::list close() {
    const std::unique_ptr<State> state(&open());
    state_ = nullptr;
    without_gil([&] { state->workspace.reset(); });
    return warnings_of(state->context);
  }

private:
  struct State {
    State(const aio::Path& home, const std::optional<aio::Path>& replaced)
        : context({}), parents(context, home) {
      if (replaced) context.privacy().add_replaced(*replaced);
      workspace.emplace(context, home);
    }

    aio::Context context;
    aio::NewDirectories parents; // those that stay empty are removed again
    std::optional<store::Workspace> workspace;
  };

  [[nodiscard]] State& open() const {
    if (state_ == nullptr) throw nb::value_error("the draft folder is closed");
    return *state_;
  }

  State* state_ = nullptr;
};

// A lock among processes. Its file exists only while it is held, or after its holder was killed.
class NameLock {
public:
  explicit NameLock(aio::Path path) : context_({}), path_(std::move(path)) {}

  // Returns false if another holder is in the way. Succeeds where the file system has no locks.
  bool try_acquire() {
    std::unique_ptr<aio::File> file = open_or_create();
    if (!file || file->try_lock().cause == aio::Cause::locked) return false;
    // The previous holder may have removed the file after it was opened here.
    const auto named = aio::status_if_present(context_, path_, aio::Links::keep);
    if (!named || !aio::same_file(*named, file->status())) return false;
    file_ = std::move(file);
    return true;
  }

  // A file that cannot be removed does no harm, as the next holder takes it over.
  void release() {
    if (file_) aio::discard_file(context_, path_);
    file_.reset();
  }

private:
  std::unique_ptr<aio::File> open_or_create() {
    if (auto file = aio::File::open_if_present(context_, path_, aio::Access::update)) return file;
    try {
      return std::make_unique<aio::File>(context_, path_, aio::Access::create);
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::exists) throw;
      return nullptr;
    }
  }

  aio::Context context_;
  aio::Path path_;
  std::unique_ptr<aio::File> file_;
};

} // namespace

void bind_drafts(nb::module_& module) {
  nb::class_<DraftFolder>(module, "DraftFolder")
      .def(nb::init<const aio::Path&, const std::optional<aio::Path>&>(), nb::arg("home"),
           nb::arg("replaces") = nb::none())
      .def("path", &DraftFolder::path)
      .def("close", &DraftFolder::close);
  nb::class_<NameLock>(module, "NameLock")
      .def(nb::init<aio::Path>())
      .def("try_acquire", &NameLock::try_acquire, Released())
      .def("release", &NameLock::release, Released());
  module.def("clear_abandoned_drafts", [](const aio::Path& home) {
    aio::Context context({});
    without_gil([&] { store::clear_abandoned_workspaces(context, home); });
    return warnings_of(context);
  });
}

} // namespace dscheckpoint::python
