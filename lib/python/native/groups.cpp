// Groups of ranks, and a Python object as their key-value store.
#include "format/notes.hpp"
#include "python/native/binding.hpp"

namespace dscheckpoint::python {
namespace {

using Path = std::filesystem::path;

class PythonStore final : public KeyValueStore {
public:
  explicit PythonStore(nb::object store) : store_(store.release()) {}
  PythonStore(const PythonStore&) = delete;
  PythonStore& operator=(const PythonStore&) = delete;

  // Any thread may let go of it last, and need not wait for the GIL.
  ~PythonStore() override {
    if (Py_IsInitialized() == 0) return;
    const auto release = [](void* store) {
      Py_DecRef(static_cast<PyObject*>(store));
      return 0;
    };
    Py_AddPendingCall(release, store_.ptr());
  }

  void set(const std::string& key, const std::string& value) override { call("set", key, &value); }
  void append(const std::string& key, const std::string& value) override {
    call("append", key, &value);
  }
  std::optional<std::string> get(const std::string& key) override { return call("get", key); }
  void remove(const std::string& key) override { call("remove", key); }

private:
  std::optional<std::string> call(const char* name, const std::string& key,
                                  const std::string* value = nullptr) {
    const HeldGil held;
    try {
      const nb::object method = store_.attr(name);
      const nb::object result =
          value == nullptr ? call_python(method, key)
                           : call_python(method, key, nb::bytes(value->data(), value->size()));
      if (result.is_none()) return std::nullopt;
      const auto bytes = nb::cast<nb::bytes>(result);
      return std::string(bytes.c_str(), bytes.size());
    } catch (const nb::python_error& error) {
      const std::string words = nb::str(error.value()).c_str();
      throw std::runtime_error(words.substr(0, words.find('\n'))); // a C++ stack trace may follow
    }
  }

  nb::handle store_;
};

} // namespace

void bind_groups(nb::module_& module) {
  nb::class_<SharedGroup>(module, "Group")
      .def("__init__",
           [](SharedGroup* self, std::uint32_t rank, std::uint32_t size, std::string_view job,
              std::int64_t timeout_ms) {
             new (self) SharedGroup{
                 std::make_shared<Group>(rank, size, job, std::chrono::milliseconds(timeout_ms))};
           })
      .def(
          "set_store",
          [](const SharedGroup& self, const nb::object& store) {
            self.group->set_store(store.is_none() ? nullptr : std::make_shared<PythonStore>(store));
          },
          nb::arg().none())
      .def("call_count",
           [](const SharedGroup& self, const Path& path) { return self.group->call_count(path); })
      .def(
          "withdraw",
          [](const SharedGroup& self, const Path& path, const std::string& kind,
             const std::string& cause) {
            self.group->withdraw(path, {.kind = format::error_kind_named(kind), .cause = cause});
          },
          Released());
}

} // namespace dscheckpoint::python
