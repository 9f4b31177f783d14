const section = document.getElementById("mistakes");
section.addEventListener("input", () => {
  const words = section.querySelector("input").value.toLowerCase().split(/\s+/);
  const subtask = section.querySelector("select").value;
  for (const row of section.querySelectorAll("li")) {
    const text = row.textContent.toLowerCase();
    row.hidden = !words.every((word) => text.includes(word)) || (subtask !== "" && row.dataset.subtask !== subtask);
  }
  section.querySelector("output").value = section.querySelectorAll("li:not([hidden])").length;
});
