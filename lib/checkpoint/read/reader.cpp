#include "dscheckpoint/reader.hpp"

#include "base/failure.hpp"
#include "checkpoint/read/tensor_set.hpp"
#include "format/box.hpp"

#include <unordered_map>

namespace dscheckpoint {
namespace {

void check_target_size(const Target& target, std::uint64_t size) {
  if (target.size_bytes() != size) {
    refuse("it takes {} bytes, but the target has {}", size, target.size_bytes());
  }
}

} // namespace

struct Reader::State {
  State(const IoOptions& options, const checkpoint::SetOpener& open)
      : context(options), set(open(context)) {
    tensors.reserve(set->tensors().size());
    for (const TensorInfo& tensor : set->tensors()) tensors.emplace(tensor.name, &tensor);
    for (const FileInfo& file : set->manifest().files) files.emplace(file.path, &file);
  }

  [[nodiscard]] const TensorInfo& tensor(std::string_view name) const {
    const auto found = tensors.find(name);
    if (found == tensors.end()) refuse("{} holds no tensor {}", to_utf8(set->path()), quote(name));
    return *found->second;
  }

  void read(std::span<const TensorRead> tensor_reads, std::span<const FileRead> file_reads,
            checkpoint::Targets targets) const {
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
    set->load_confirmed(wanted, targets);
    for (const checkpoint::Wanted& each : wanted) {
      const Sink* sink = each.target->sink();
      if (sink == nullptr) continue;
      if (const auto fallback = sink->fallback()) context.note_fallback(*fallback);
    }
  }

  mutable aio::Context context;
  std::unique_ptr<checkpoint::TensorSet> set;
  std::unordered_map<std::string_view, const TensorInfo*> tensors;
  std::unordered_map<std::string_view, const FileInfo*> files;
};

Reader checkpoint::make_reader(const IoOptions& options, const SetOpener& open) {
  return Reader(std::make_unique<Reader::State>(options, open));
}

// The constructor that takes a path is in interop/open/open.cpp, since it opens any format.
Reader::Reader(std::unique_ptr<State> state) : state_(std::move(state)) {}
Reader::Reader(Reader&&) noexcept = default;
Reader& Reader::operator=(Reader&&) noexcept = default;
Reader::~Reader() = default;

const Manifest& Reader::manifest() const { return state_->set->manifest(); }

const TensorInfo* Reader::find(std::string_view name) const {
  const auto found = state_->tensors.find(name);
  return found == state_->tensors.end() ? nullptr : found->second;
}

const TensorInfo& Reader::tensor(std::string_view name) const { return state_->tensor(name); }

void Reader::read(std::span<const TensorRead> tensors, std::span<const FileRead> files) const {
  state_->read(tensors, files, checkpoint::Targets::in_use);
}

void Reader::read_fresh(std::span<const TensorRead> tensors) const {
  state_->read(tensors, {}, checkpoint::Targets::fresh);
}

Statistics Reader::statistics() const { return state_->context.statistics(); }

} // namespace dscheckpoint
