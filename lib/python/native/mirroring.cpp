// The mirror of a framework's numbered folders, such as Trainer's checkpoint-N.
#include "python/native/binding.hpp"

#include "base/text.hpp"
#include "checkpoint/run/step_copy.hpp"
#include "checkpoint/run/uploader.hpp"

#include <charconv>

namespace dscheckpoint::python {
namespace {

class NumberedMirror {
public:
  NumberedMirror(aio::Path root, aio::Path mirror, std::string prefix, std::uint64_t limit,
                 const SaveOptions& options)
      : root_(std::move(root)), mirror_(std::move(mirror)), prefix_(std::move(prefix)),
        limit_(limit), verify_(options.verify), io_(options.io),
        uploader_(checkpoint::Uploader::make(mirror_, io_, limit,
                                             std::bind_front(&NumberedMirror::upload, this))) {}

  [[nodiscard]] checkpoint::Uploader& uploader() const { return *uploader_; }

  // The mirror keeps `best` too, and deletes nothing until a step is `new`.
  void add(const std::vector<std::uint64_t>& steps, std::optional<std::uint64_t> best,
           bool is_new) {
    const std::lock_guard lock(mutex_);
    best_ = best;
    if (is_new) latest_ = steps.back();
    uploader_->add(steps);
  }

  [[nodiscard]] std::vector<std::uint64_t> committed() const {
    aio::Context context(io_);
    std::vector<std::uint64_t> steps = numbers(context);
    std::erase_if(steps, [&](std::uint64_t step) { return !is_committed(context, step); });
    return steps;
  }

private:
  [[nodiscard]] aio::Path name_of(std::uint64_t step) const {
    return from_utf8(text("{}{}", prefix_, step));
  }

  bool is_committed(aio::Context& context, std::uint64_t step) const {
    return store::read_seal(context, mirror_ / name_of(step)).has_value();
  }

  std::vector<std::uint64_t> numbers(aio::Context& context) const {
    const std::unique_ptr<store::Store> place = store::open(context, mirror_);
    std::vector<std::uint64_t> steps;
    if (place->presence() == store::Presence::absent) return steps;
    for (const std::string& name : place->list_places()) {
      if (!name.starts_with(prefix_)) continue;
      std::uint64_t step = 0;
      std::from_chars(name.data() + prefix_.size(), name.data() + name.size(), step);
      if (name == to_utf8(name_of(step))) steps.push_back(step);
    }
    std::ranges::sort(steps);
    return steps;
  }

  void upload(aio::Context& context, std::uint64_t step) {
    CopyResult unused;
    checkpoint::copy_step(context, root_ / name_of(step), mirror_ / name_of(step),
                          {.overwrite = true, .verify = verify_}, unused);
    store::tidying(context, [&] { rotate(context); });
  }

  // These folders bear no mark of their run. Those above the latest save are an earlier launch's
  // progress, and so are neither counted nor deleted.
  void rotate(aio::Context& context) {
    std::unique_lock lock(mutex_);
    const auto latest = latest_;
    const auto best = best_;
    lock.unlock();
    if (!latest) return;
    std::vector<std::uint64_t> steps = numbers(context);
    const std::uint64_t highest = steps.empty() ? 0 : steps.back();
    lock.lock();
    const bool is_ahead = highest > latest_;
    lock.unlock();
    if (is_ahead && is_committed(context, highest) && !std::exchange(warned_, true)) {
      context.warn(text("{} is from an earlier launch. A resume takes the highest number, and this "
                        "run will replace the checkpoints that it reaches",
                        to_utf8(mirror_ / name_of(highest))));
    }
    if (limit_ == 0) return;
    store::Collection abandoned;
    std::erase_if(steps, [&](std::uint64_t step) {
      if (step > latest) return true;
      store::open(context, mirror_ / name_of(step))->collect_saves(abandoned);
      return !is_committed(context, step);
    });
    std::size_t count = steps.size();
    for (const std::uint64_t step : steps) {
      if (count <= limit_ || step == best || step == steps.back()) continue;
      store::open(context, mirror_ / name_of(step))->delete_checkpoint();
      --count;
    }
  }

  const aio::Path root_;
  const aio::Path mirror_;
  const std::string prefix_;
  const std::uint64_t limit_;
  const bool verify_;
  const IoOptions io_;
  bool warned_ = false;
  std::mutex mutex_; // for the next two
  std::optional<std::uint64_t> latest_;
  std::optional<std::uint64_t> best_;
  std::shared_ptr<checkpoint::Uploader> uploader_; // last, as its thread uses the rest
};

} // namespace

void bind_mirroring(nb::module_& module) {
  nb::class_<NumberedMirror>(module, "NumberedMirror")
      .def(nb::init<aio::Path, aio::Path, std::string, std::uint64_t, const SaveOptions&>())
      .def("add", &NumberedMirror::add, nb::arg(), nb::arg().none(), nb::arg())
      .def("committed", &NumberedMirror::committed, Released())
      .def("release", [](const NumberedMirror& self,
                         std::uint64_t step) { return self.uploader().release(step); })
      .def("take_warnings",
           [](const NumberedMirror& self) {
             nb::list all;
             for (const std::string& each : self.uploader().take_warnings())
               all.append(to_python(each));
             return all;
           })
      .def(
          "wait", [](const NumberedMirror& self) { self.uploader().wait(check_signals); },
          Released())
      .def(
          "stop", [](const NumberedMirror& self) { self.uploader().stop(); }, Released());
}

} // namespace dscheckpoint::python
