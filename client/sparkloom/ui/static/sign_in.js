// The printed address ends in the secret. It is sent as a form's field, and taken out of the address bar.
function signIn() {
  if (!location.hash || location.pathname !== "/") return;
  const form = document.querySelector("form");
  form.secret.value = location.hash.slice(1);
  history.replaceState(null, "", "/");
  form.submit();
}

signIn();
addEventListener("hashchange", signIn);
