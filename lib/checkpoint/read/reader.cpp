#include "dscheckpoint/reader.hpp"

#include "base/failure.hpp"
#include "checkpoint/read/reader_state.hpp"
#include "format/box.hpp"

namespace dscheckpoint {
namespace {

void check_target_size(const Target& target, std::uint64_t size) {
  if (target.size_bytes() != size) {
    refuse("it takes {} bytes, but the target has {}", size, target.size_bytes());
  }
}

} // namespace

Reader::State::State(const IoOptions& options, const checkpoint::SetOpener& open)
    : context(options), set(open(context)),
      read_ahead(context, *set, [this] { note_background_use(); }) {
  context.keep_buffers_and_threads();
  tensors.reserve(set->tensors().size());
  for (const TensorInfo& tensor : set->tensors()) tensors.emplace(tensor.name, &tensor);
  for (const FileInfo& file : set->manifest().files) files.emplace(file.path, &file);
}

const TensorInfo& Reader::State::tensor(std::string_view name) const {
  const auto found = tensors.find(name);
  if (found == tensors.end()) refuse("{} holds no tensor {}", to_utf8(set->path()), quote(name));
  return *found->second;
}

std::vector<checkpoint::Wanted>
Reader::State::wanted_by(std::span<const TensorRead> tensor_reads,
                         std::span<const FileRead> file_reads) const {
  std::vector<checkpoint::Wanted> wanted;
  wanted.reserve(tensor_reads.size() + file_reads.size());
  for (const TensorRead& request : tensor_reads) {
    const TensorInfo& info = tensor(request.name);
    about_tensor(request.name, [&] {
      if (request.slice) format::check_box(*request.slice, info.shape);
      check_target_size(request.target,
                        byte_size(info.dtype, request.slice ? request.slice->shape : info.shape));
    });
    wanted.push_back({nullptr, &info, &request.target, 0, request.slice});
  }
  for (const FileRead& request : file_reads) {
    const auto found = files.find(request.path);
    if (found == files.end()) {
      refuse("{} holds no file {}", to_utf8(set->path()), quote(request.path));
    }
    amending([&] { check_target_size(request.target, found->second->size_bytes); },
             [&](Fault& fault) { fault.path = request.path; });
    wanted.push_back({found->second, nullptr, &request.target, 0});
  }
  return wanted;
}

void Reader::State::read(std::span<const TensorRead> tensor_reads,
                         std::span<const FileRead> file_reads, checkpoint::Targets targets) {
  const std::vector<checkpoint::Wanted> wanted = wanted_by(tensor_reads, file_reads);
  if (!context.options().read_ahead || !read_ahead.serve(wanted))
    set->load_confirmed(wanted, targets);
  for (const checkpoint::Wanted& each : wanted) {
    const Sink* sink = each.target->sink();
    if (sink == nullptr) continue;
    if (const auto fallback = sink->fallback()) context.note_fallback(*fallback);
  }
}

bool Reader::State::is_inherited() const {
  return background_process_ != 0 && background_process_ != aio::process_id();
}

Reader::State& Reader::State::for_this_process() {
  if (!is_inherited()) return *this;
  const std::lock_guard lock(fork_mutex_);
  if (!in_child_) {
    in_child_ = std::make_unique<State>(context.options(),
                                        [&](aio::Context& own) { return set->reopen(own); });
  }
  return in_child_->for_this_process();
}

Reader checkpoint::make_reader(const IoOptions& options, const SetOpener& open) {
  return Reader(std::make_unique<Reader::State>(options, open));
}

// The constructor that takes a path is in interop/open/open.cpp, since it opens any format.
Reader::Reader(std::unique_ptr<State> state) : state_(std::move(state)) {}
Reader::Reader(Reader&&) noexcept = default;

Reader& Reader::operator=(Reader&& other) noexcept {
  const Reader old(std::exchange(state_, std::move(other.state_)));
  return *this;
}

Reader::~Reader() {
  if (state_ && state_->is_inherited()) std::ignore = state_.release();
}

Reader::State& Reader::state() const { return state_->for_this_process(); }

const Manifest& Reader::outline() const { return state_->set->manifest(); }

const Manifest& Reader::manifest() const {
  if (outline().index.tilings.empty()) return outline();
  State& own = state();
  const std::lock_guard lock(own.listing_mutex);
  if (!own.with_all_pieces) own.with_all_pieces = own.set->with_all_pieces();
  return *own.with_all_pieces;
}

const TensorInfo* Reader::find(std::string_view name) const {
  const auto found = state_->tensors.find(name);
  return found == state_->tensors.end() ? nullptr : found->second;
}

const TensorInfo& Reader::tensor(std::string_view name) const { return state_->tensor(name); }

void Reader::read(std::span<const TensorRead> tensors, std::span<const FileRead> files) const {
  state().read(tensors, files, checkpoint::Targets::in_use);
}

void Reader::read_fresh(std::span<const TensorRead> tensors) const {
  state().read(tensors, {}, checkpoint::Targets::fresh);
}

void Reader::release() const {
  if (state_->is_inherited()) return;
  state_->read_ahead.stop();
  state_->context.buffer_pool()->clear();
}

Statistics Reader::statistics() const { return state().context.statistics(); }

} // namespace dscheckpoint
