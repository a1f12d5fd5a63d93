// Makes the state tree's nodes for Python's scalars and built-in containers. _state/encode.py makes
// those of all other values, and names the tensors. docs/state.md defines the nodes.
#include "python/native/plain_values.hpp"

#include "base/text.hpp"

#include <unordered_map>
#include <unordered_set>

namespace dscheckpoint::python {
namespace {

// Calls `visit` for each item of an iterable, until it returns false.
template <class Visit> bool all_items(nb::handle items, Visit visit) {
  if (PyList_CheckExact(items.ptr()) || PyTuple_CheckExact(items.ptr())) {
    const SequenceItems sequence(items);
    for (std::size_t i = 0; i < sequence.size(); ++i) {
      if (!visit(sequence[i])) return false;
    }
    return true;
  }
  const nb::object iterator = owned(PyObject_GetIter(items.ptr()));
  while (PyObject* item = PyIter_Next(iterator.ptr())) {
    if (!visit(nb::steal(item))) return false;
  }
  if (PyErr_Occurred() != nullptr) throw nb::python_error();
  return true;
}

// Calls `visit` for each key and value, until it returns false. With `may_change`, `visit` may run
// the program's own code, and the mapping's iterator then reports a change of its size.
template <class Visit> bool all_entries(nb::handle mapping, bool may_change, Visit visit) {
  if (may_change) {
    return all_items(mapping.attr("items")(), [&](const nb::object& pair) {
      return visit(nb::object(pair[0]), nb::object(pair[1]));
    });
  }
  PyObject* key = nullptr;
  PyObject* value = nullptr;
  for (Py_ssize_t at = 0; PyDict_Next(mapping.ptr(), &at, &key, &value) != 0;) {
    if (!visit(nb::borrow(key), nb::borrow(value))) return false;
  }
  return true;
}

nb::object tagged(nb::handle tag, nb::handle content) {
  nb::dict node;
  check_status(PyDict_SetItem(node.ptr(), tag.ptr(), content.ptr()));
  return node;
}

// Where a container lies in the state.
struct Site {
  nb::handle walk; // the Encoded that takes values that are not plain; null if all are plain
  nb::handle name;
  unsigned depth = 0;
  bool is_replicated = false; // whether other ranks give a node for this place too

  [[nodiscard]] Site plain_child() const { return {{}, {}, depth + 1, is_replicated}; }
};

// The nodes of one save. It notes which mutable values occur more than once.
class NodeMaker {
public:
  explicit NodeMaker(bool is_alone) : is_alone_(is_alone) {}

  // The node of None, a bool, an int, a float, a str or bytes. Any other value is its own node.
  [[nodiscard]] nb::object scalar(nb::handle value) const {
    PyObject* object = value.ptr();
    if (PyLong_CheckExact(object) || PyFloat_CheckExact(object)) {
      // The tree's writer tags these numbers. Only a group sorts and digests nodes before that.
      if (is_alone_) return nb::borrow(value);
      std::string buffer;
      if (const std::optional<TaggedNumber> number = tagged_number(object, buffer)) {
        return tagged(nb::str(number->tag), string_object(number->digits));
      }
    } else if (PyUnicode_CheckExact(object)) {
      if (PyUnicode_AsUTF8AndSize(object, nullptr) == nullptr) {
        if (PyErr_ExceptionMatches(PyExc_UnicodeEncodeError) == 0) throw nb::python_error();
        PyErr_Clear();
        return tagged(nb::str("str"), value.attr("encode")("utf-8", "surrogatepass").attr("hex")());
      }
    } else if (PyBytes_CheckExact(object)) {
      const auto bytes = nb::borrow<nb::bytes>(value);
      return tagged(bytes_tag_, string_object(base64({bytes.c_str(), bytes.size()})));
    }
    return nb::borrow(value);
  }

  // The node of a list, a tuple, a dict, a set or a frozenset.
  nb::object container(nb::handle value, const Site& site) {
    PyObject* object = value.ptr();
    const std::size_t repeats_before = repeats.size();
    if (PyList_CheckExact(object)) return note(value, items(value, site), repeats_before);
    if (PyTuple_CheckExact(object)) return tagged(tuple_tag_, items(value, site));
    if (PyDict_CheckExact(object)) {
      return note(value, tagged(dict_tag_, entries(value, site)), repeats_before);
    }
    if (PyFrozenSet_CheckExact(object)) return tagged(frozenset_tag_, members(value, site));
    return note(value, tagged(set_tag_, members(value, site)), repeats_before);
  }

  // The content of a mapping's node.
  nb::object entries(nb::handle mapping, const Site& site) {
    nb::list nodes;
    bool has_only_string_keys = true;
    all_entries(mapping, site.walk.is_valid(), [&](nb::handle key, nb::handle value) {
      const nb::object key_node = key_or_member(key, site);
      has_only_string_keys = has_only_string_keys && PyUnicode_CheckExact(key_node.ptr());
      nodes.append(key_node);
      nodes.append(child(key, value, site));
      return true;
    });
    if (!site.is_replicated || !has_only_string_keys) return nodes;
    const nb::dict merged;
    for (std::size_t i = 0; i < nodes.size(); i += 2) {
      check_status(PyDict_SetItem(merged.ptr(), nodes[i].ptr(), nodes[i + 1].ptr()));
    }
    return tagged(union_tag_, merged);
  }

  // Records the node of a mutable value, and returns it. `repeats_before` is the length that
  // `repeats` had before the walk entered the value.
  nb::object note(nb::handle value, nb::object node, std::size_t repeats_before) {
    const auto [place, is_new] = first_.try_emplace(value.ptr(), nb::borrow(value), node);
    if (!is_new) {
      // The repeats among its parts go, because they are shared with it.
      check_status(PyList_SetSlice(repeats.ptr(), static_cast<Py_ssize_t>(repeats_before),
                                   PY_SSIZE_T_MAX, nullptr));
      repeats.append(nb::make_tuple(place->second.second, node));
    }
    return node;
  }

  void clear() { first_.clear(); }

  nb::list repeats; // pairs of the first node of a value and a later one

private:
  // Returns a null object if the value is not plain.
  nb::object plain_node(nb::handle value, const Site& parent) {
    signals_.step();
    if (is_scalar(value.ptr())) return scalar(value);
    if (parent.walk.is_valid() && !is_plain(value, parent.depth + 1, signals_)) return {};
    if (PyBytes_CheckExact(value.ptr())) return scalar(value);
    // A signal handler may have changed a container since is_plain() looked into it.
    if (!is_container(value.ptr()) || parent.depth >= max_state_depth) {
      throw std::runtime_error("the state changed while it was being saved");
    }
    return container(value, parent.plain_child());
  }

  template <class Key> nb::object child(Key key, nb::handle value, const Site& site) {
    if (nb::object node = plain_node(value, site); node.is_valid()) return node;
    return call_python(site.walk.attr(at_name_), key, value, site.name, site.depth);
  }

  nb::object key_or_member(nb::handle key, const Site& site) {
    if (nb::object node = plain_node(key, site); node.is_valid()) return node;
    return call_python(site.walk.attr("_key"), key, site.depth);
  }

  nb::object items(nb::handle sequence, const Site& site) {
    nb::list nodes;
    std::size_t index = 0;
    all_items(sequence, [&](const nb::object& item) {
      check_status(PyList_Append(nodes.ptr(), child(index++, item, site).ptr()));
      return true;
    });
    return nodes;
  }

  nb::object members(nb::handle set, const Site& site) {
    nb::list nodes;
    all_items(set, [&](const nb::object& member) {
      check_status(PyList_Append(nodes.ptr(), key_or_member(member, site).ptr()));
      return true;
    });
    // The order of a set differs from process to process.
    if (site.is_replicated) nodes.attr("sort")(nb::arg("key") = nb::builtins()["repr"]);
    return nodes;
  }

  // By the value's address: the value, which keeps that address from recurring, and its first node.
  std::unordered_map<const PyObject*, std::pair<nb::object, nb::object>> first_;
  bool is_alone_; // the save has one rank
  SignalCheck signals_;
  nb::str bytes_tag_{"bytes"}, tuple_tag_{"tuple"};
  nb::str dict_tag_{"dict"}, set_tag_{"set"}, frozenset_tag_{"frozenset"}, union_tag_{"union"};
  nb::object at_name_ = owned(PyUnicode_InternFromString("_at"));
};

// Finds the places of some nodes in a tree.
struct PathFinder {
  void search(nb::handle node) {
    if (wanted.contains(reinterpret_cast<std::uintptr_t>(node.ptr()))) {
      found.append(nb::make_tuple(node, owned(PySequence_List(path.ptr()))));
    }
    if (PyDict_CheckExact(node.ptr())) {
      for (const auto [key, child] : nb::borrow<nb::dict>(node)) step(key, child);
    } else if (PyList_CheckExact(node.ptr())) {
      for (std::size_t index = 0; const nb::handle child : nb::borrow<nb::list>(node)) {
        step(index++, child);
      }
    }
  }

  template <class Key> void step(Key key, nb::handle child) {
    signals.step();
    if (!PyDict_CheckExact(child.ptr()) && !PyList_CheckExact(child.ptr())) return;
    path.append(key);
    search(child);
    check_status(PySequence_DelItem(path.ptr(), -1));
  }

  std::unordered_set<std::uintptr_t> wanted;
  nb::list found;
  nb::list path;
  SignalCheck signals;
};

nb::list find_paths(nb::handle tree, const std::vector<std::uintptr_t>& node_ids) {
  PathFinder finder;
  finder.wanted.insert(node_ids.begin(), node_ids.end());
  finder.search(tree);
  return finder.found;
}

} // namespace

bool is_plain(nb::handle value, unsigned depth, SignalCheck& signals) {
  signals.step();
  PyObject* object = value.ptr();
  if (is_scalar(object)) return true;
  if (depth > max_state_depth) return false;
  if (PyBytes_CheckExact(object)) return nb::len(value) <= max_inline_bytes;
  const auto is_plain_part = [&](const nb::object& part) {
    return is_plain(part, depth + 1, signals);
  };
  if (!PyDict_CheckExact(object)) return is_container(object) && all_items(value, is_plain_part);
  return all_entries(value, false, [&](const nb::object& key, const nb::object& entry) {
    return is_plain_part(key) && is_plain_part(entry);
  });
}

void bind_tree_encoding(nb::module_& module) {
  nb::class_<NodeMaker>(module, "NodeMaker")
      .def(nb::init<bool>())
      .def("scalar", &NodeMaker::scalar, nb::arg().none())
      .def("container",
           [](NodeMaker& self, nb::handle value, nb::handle walk, nb::handle name, unsigned depth,
              bool is_replicated) {
             return self.container(value, {walk, name, depth, is_replicated});
           })
      .def("entries",
           [](NodeMaker& self, nb::handle value, nb::handle walk, nb::handle name, unsigned depth,
              bool is_replicated) {
             return self.entries(value, {walk, name, depth, is_replicated});
           })
      .def("note", &NodeMaker::note)
      .def("clear", &NodeMaker::clear)
      .def_ro("repeats", &NodeMaker::repeats);
  module.def("find_paths", find_paths);
  module.def(
      "is_plain",
      [](nb::handle value) {
        SignalCheck signals;
        return is_plain(value, 0, signals);
      },
      nb::arg().none());
  module.attr("MAX_DEPTH") = max_state_depth;
  module.attr("MOST_INLINE_BYTES") = max_inline_bytes;
}

} // namespace dscheckpoint::python
