// The Reader, copy and the listing of a run.
#include "python/native/binding.hpp"

#include "checkpoint/read/pattern_set.hpp"
#include "checkpoint/read/reader_state.hpp"
#include "dscheckpoint/copy.hpp"
#include "format/state/edit.hpp"
#include "interop/open/open.hpp"

namespace dscheckpoint::python {
namespace {

using Path = std::filesystem::path;

// (dtype, shape, the name that holds its bytes), or None if there is no such tensor.
nb::object find_tensor(const Reader& reader, std::string_view name) {
  const TensorInfo* tensor = reader.find(name);
  if (tensor == nullptr) return nb::none();
  const TensorInfo& holder =
      tensor->alias_of ? reader.outline().tensors[*tensor->alias_of] : *tensor;
  return nb::make_tuple(to_python(to_string(tensor->dtype)), nb::tuple(nb::cast(tensor->shape)),
                        to_python(holder.name));
}

nb::list tensor_names(const Reader& reader) {
  nb::list names;
  for (const TensorInfo& tensor : reader.outline().tensors) names.append(to_python(tensor.name));
  return names;
}

// Each request is (name, memory, size in bytes, None or (start, shape)).
struct Requests {
  explicit Requests(const nb::list& requests) {
    reads.reserve(requests.size());
    for (const nb::handle request : requests) {
      TensorRead& read = reads.emplace_back();
      read.name = nb::cast<std::string>(request[0]);
      read.target = target_from(request[1], nb::cast<std::uint64_t>(request[2]), fresh);
      const nb::object slice = request[3];
      if (!slice.is_none()) read.slice = Box{nb::cast<Shape>(slice[0]), nb::cast<Shape>(slice[1])};
    }
  }

  aio::FreshMemory fresh;
  std::vector<TensorRead> reads;
};

// `in_use` says that some of the memory belongs to the caller's own tensors, which outlive a
// failure.
void read_tensors(const Reader& reader, const nb::list& list, bool in_use) {
  const Requests requests(list);
  without_gil([&] { in_use ? reader.read(requests.reads) : reader.read_fresh(requests.reads); });
}

// Reads batches of new tensors in the background. The package must close it before it lets go of
// their memory.
class Batches {
public:
  Batches(const Reader& reader, std::vector<std::uint64_t> sizes_bytes)
      : state_(reader.state()), prefetcher_(std::in_place, state_.context, std::move(sizes_bytes)) {
    state_.note_background_use();
  }

  // `allocate(first, end)` returns the requests for the tensors at those positions. Returns whether
  // there was another batch, which has then been read.
  bool next(nb::handle allocate) {
    const ReleasedGil released;
    const auto prepare = [&](checkpoint::Prefetcher::Batch& batch) {
      const HeldGil held;
      const auto requests = std::make_shared<Requests>(
          nb::cast<nb::list>(call_python(allocate, batch.first, batch.end)));
      batch.memory = requests;
      batch.read = [&state = state_, wanted = state_.wanted_by(requests->reads, {})] {
        state.set->load_confirmed(wanted, checkpoint::Targets::fresh);
      };
    };
    const bool found = prefetcher_.value().next(prepare).has_value();
    prefetcher_->start_more(prepare);
    return found;
  }

  void close() { prefetcher_.reset(); }

private:
  Reader::State& state_;
  std::optional<checkpoint::Prefetcher> prefetcher_;
};

// Each is (path, size, whether it is sealed, the names of its tensors, its metadata).
nb::list list_files(const Reader& reader) {
  nb::list files;
  for (const FileInfo& file : reader.outline().files) {
    nb::list names;
    for (const std::size_t index : file.tensors)
      names.append(to_python(reader.outline().tensors[index].name));
    files.append(
        nb::make_tuple(to_python(file.path), file.size_bytes, file.sealed, names, file.metadata));
  }
  return files;
}

void read_file(const Reader& reader, std::string path, nb::handle address,
               std::uint64_t size_bytes) {
  aio::FreshMemory fresh;
  const FileRead request{std::move(path), target_from(address, size_bytes, fresh)};
  without_gil([&] { reader.read({}, {&request, 1}); });
}

// Asks the Python package about each class of a torch file once. Every read parses the file again,
// and must get the same answers.
std::function<bool(std::string_view)> class_knowledge() {
  using Answers = std::map<std::string, bool, std::less<>>; // guarded by the GIL
  return [answers = std::make_shared<Answers>()](std::string_view name) {
    const HeldGil held;
    if (const auto known = answers->find(name); known != answers->end()) return known->second;
    const nb::object ask =
        nb::module_::import_("dscheckpoint._loading.pickled").attr("knows_class");
    const bool answer = nb::cast<bool>(call_python(ask, std::string(name)));
    return answers->emplace(name, answer).first->second;
  };
}

void open_reader(Reader* self, const Path& path, const IoOptions& options, bool opaque) {
  interop::OpenOptions how{opaque ? interop::Unknown::opaque : interop::Unknown::refused};
  how.unknown.knows_class = class_knowledge();
  new (self)
      Reader(without_gil([&] { return interop::open_reader(path, interruptible(options), how); }));
}

nb::dict copy_between(const Path& source, const Path& destination, const IoOptions& options,
                      bool overwrite, bool verify) {
  const CopyResult result = without_gil([&] {
    return copy_checkpoints(source, destination, {interruptible(options), overwrite, verify});
  });
  nb::dict out;
  out["copied_count"] = result.copied_count;
  out["present_count"] = result.present_count;
  out["stored_bytes"] = result.stored_bytes;
  out["reused_bytes"] = result.reused_bytes;
  out["statistics"] = to_python(result.statistics);
  return out;
}

} // namespace

void bind_reading(nb::module_& module) {
  nb::class_<Reader>(module, "Reader")
      .def("__init__", open_reader)
      .def("run", [](const Reader& self) { return self.outline().run; })
      .def("id", [](const Reader& self) { return self.outline().id; })
      .def("writer", [](const Reader& self) { return to_python(self.outline().writer); })
      .def("names", tensor_names)
      .def("find", find_tensor)
      .def("state",
           [](const Reader& self) {
             const std::optional<std::string> whole = state::with_weight_files(self.outline());
             return to_python(whole ? *whole : self.outline().state);
           })
      .def("pruned",
           [](const Reader& self) { return self.outline().run.value_or(RunRecord{}).pruned; })
      .def("metadata", [](const Reader& self) { return self.outline().metadata; })
      .def("files", list_files)
      .def("read", read_tensors)
      .def("read_file", read_file)
      .def("release", &Reader::release, Released())
      .def("statistics", [](const Reader& self) { return to_python(self.statistics()); });
  nb::class_<Batches>(module, "Batches")
      .def(nb::init<const Reader&, std::vector<std::uint64_t>>(), nb::keep_alive<1, 2>())
      .def("next", &Batches::next)
      .def("close", &Batches::close, Released());
  nb::class_<checkpoint::PatternSet>(module, "PatternSet")
      .def(nb::init<std::vector<std::string>>())
      .def("match", &checkpoint::PatternSet::match)
      .def("first_unmatched", &checkpoint::PatternSet::first_unmatched);
  module.def("byte_size", [](std::string_view dtype, const Shape& shape) {
    return byte_size(parse_dtype(dtype).value(), shape);
  });
  module.def("copy", copy_between);
}

} // namespace dscheckpoint::python
